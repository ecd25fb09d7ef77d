# The fitted head, then tuning, which is kept only if validation data shows a gain.
stages: [probe, stop-if-enough, tune, blend, refit, keep-better]
tuned_share: 0.34
layer_decay: 0.85
learning_rate: 2e-4
usual_epochs: 3
# Without a limit, a large data set would make this take as long as `full`.
step_limit: 5000
vit:
  # For the same time, all blocks on small pictures learn more than the top ones on large pictures.
  tuned_share: 1
  parameter_limit: 100000000
  early_scale: 0.5
  late_scale: 0.75
  head_rate: 10
  adam_beta2: 0.95
  weight_decay: 0.05
  # Each range runs from an encoder that nearly does the job to one that has much to learn. The
  # first ends were the best on TrashNet and PatchCamelyon, and the second on traffic signs.
  learning_rate: [3e-5, 1e-4]
  layer_decay: [0.9, 0.8]
  min_crop: [0.6, 0.35]
  colour_jitter: [0.2, 0.4]
  change_kept: [0.7, 1]
  starting_head: [0.5, 0]
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  stages: [probe, tune, refit, keep-better]
  tuned_share: 1
  layer_decay: 0.7
  learning_rate: 1e-3
  usual_epochs: 6
