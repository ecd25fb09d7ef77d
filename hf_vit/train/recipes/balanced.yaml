# The fitted head, then the upper blocks, kept only if validation data shows a gain.
tuned_share: 0.34
layer_decay: 0.85
learning_rate: 2e-4
num_train_epochs: 3
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  tuned_share: 1
  layer_decay: 0.7
  learning_rate: 1e-3
  num_train_epochs: 6
