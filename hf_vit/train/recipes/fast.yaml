# One pass over the images, and a head fitted to their features.
tuned_share: 0
vit:
  # Half the patches, for about a point of accuracy. Windows and projections resize less well.
  image_scale: 0.75
