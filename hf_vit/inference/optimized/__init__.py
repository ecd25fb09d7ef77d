"""The faster forms that `hf-vit optimize` saves: int8, merged tokens and cascades."""
