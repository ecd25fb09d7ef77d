# The fitted head, then the upper blocks, kept only if validation data shows a gain.
stages: [probe, stop-if-enough, tune, blend, refit, keep-better]
tuned_share: 0.34
layer_decay: 0.85
learning_rate: 2e-4
num_train_epochs: 3
# Without a limit, a large data set would make this take as long as `full`.
step_limit: 5000
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  stages: [probe, tune, refit, keep-better]
  tuned_share: 1
  layer_decay: 0.7
  learning_rate: 1e-3
  num_train_epochs: 6
