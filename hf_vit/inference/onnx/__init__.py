"""`hf-vit export`: a model as ONNX files."""
