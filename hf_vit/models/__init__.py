"""The architectures. These files are copied beside the weights, so they need only torch and
transformers, stay flat, and import each other as `from .sibling import name`.
"""

from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

from .base import ImageClassifier
from .linformer import HFLinformerForImageClassification
from .swin import HFSwinForImageClassification
from .vit import HFViTForImageClassification

ARCHITECTURES: dict[str, type[ImageClassifier]] = {
    "vit": HFViTForImageClassification,
    "linformer": HFLinformerForImageClassification,
    "swin": HFSwinForImageClassification,
}

for _classifier in ARCHITECTURES.values():
    _config = _classifier.config_class
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _classifier.encoder_class)
    AutoModelForImageClassification.register(_config, _classifier)
