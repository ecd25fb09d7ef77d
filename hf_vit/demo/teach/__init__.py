"""`hf-vit teach`: the owner's app. It shows their images, so it never leaves their machine."""
