# The fitted head, then every weight.
stages: [probe, tune, refit]
trial: true
tuned_share: 1
layer_decay: 0.8
learning_rate: 1e-4
usual_epochs: 3
# Half the pixels for the first half of the steps. Accuracy changed by no more than noise.
early_scale: 0.7
vit:
  # As in `balanced`, from the best of several bases, and for longer.
  stages: [probe, tune, blend, refit]
  usual_epochs: 8
  early_scale: 0.5
  late_scale: 0.75
  head_rate: 10
  adam_beta2: 0.95
  weight_decay: 0.05
  learning_rate: [3e-5, 1e-4]
  layer_decay: [0.9, 0.8]
  min_crop: [0.6, 0.35]
  colour_jitter: [0.2, 0.4]
  change_kept: [0.7, 1]
  starting_head: [0.5, 0]
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  layer_decay: 0.7
  learning_rate: 1e-3
  usual_epochs: 6
