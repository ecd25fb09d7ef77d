# One pass over the images, and a head fitted to their features.
stages: [probe]
vit:
  # Half the patches, for about a point of accuracy. Windows and projections resize less well.
  pretrained_scale: 0.75
