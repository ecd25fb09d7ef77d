# The fitted head, then every weight.
tuned_share: 1
layer_decay: 0.8
learning_rate: 1e-4
num_train_epochs: 3
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  layer_decay: 0.7
  learning_rate: 1e-3
  num_train_epochs: 6
