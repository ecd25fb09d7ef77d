"""The architectures. These files are copied beside the weights, so they need only torch and
transformers, stay flat, and import each other as `from .sibling import name`.
"""

from transformers import AutoBackbone, AutoConfig, AutoModel, AutoModelForImageClassification

from .base import ImageClassifier
from .linformer import HFLinformerBackbone, HFLinformerForImageClassification
from .swin import HFSwinBackbone, HFSwinForImageClassification
from .visual_transformer import HFVisualTransformerForImageClassification
from .vit import HFViTBackbone, HFViTForImageClassification

ARCHITECTURES: dict[str, type[ImageClassifier]] = {
    "vit": HFViTForImageClassification,
    "linformer": HFLinformerForImageClassification,
    "swin": HFSwinForImageClassification,
    "vt": HFVisualTransformerForImageClassification,
}

for _classifier in ARCHITECTURES.values():
    _config = _classifier.config_class
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _classifier.encoder_class)
    AutoModelForImageClassification.register(_config, _classifier)
for _backbone in (HFViTBackbone, HFLinformerBackbone, HFSwinBackbone):
    AutoBackbone.register(_backbone.config_class, _backbone)
