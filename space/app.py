"""A Hugging Face Space for the models that are listed here."""

from hf_vit.demo.serve import serve

MODELS = [
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "microsoft/swin-tiny-patch4-window7-224",
]

if __name__ == "__main__":
    serve(MODELS, host=None)  # A Space sets the address to listen on.
