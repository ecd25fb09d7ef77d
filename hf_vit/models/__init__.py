"""The architectures. These files are copied beside the weights, so they need only torch and
transformers, stay flat, and import each other as `from .sibling import name`.
"""

from transformers import AutoBackbone, AutoConfig, AutoModel, AutoModelForImageClassification

from .backbone import Backbone
from .base import ImageClassifier
from .linformer import HFLinformerForImageClassification
from .swin import HFSwinForImageClassification
from .visual_transformer import HFVisualTransformerForImageClassification
from .vit import HFViTForImageClassification

ARCHITECTURES: dict[str, type[ImageClassifier]] = {
    "vit": HFViTForImageClassification,
    "linformer": HFLinformerForImageClassification,
    "swin": HFSwinForImageClassification,
    "vt": HFVisualTransformerForImageClassification,
}
# The public classes by name, as `hf_vit` offers them.
CLASSES: dict[str, type] = {}

for _classifier in ARCHITECTURES.values():
    _config, _encoder = _classifier.config_class, _classifier.encoder_class
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _encoder)
    AutoModelForImageClassification.register(_config, _classifier)
    CLASSES |= {kind.__name__: kind for kind in (_config, _encoder, _classifier)}
for _backbone in Backbone.__subclasses__():
    AutoBackbone.register(_backbone.config_class, _backbone)
    CLASSES[_backbone.__name__] = _backbone
