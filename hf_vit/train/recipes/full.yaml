# The fitted head, then every weight.
stages: [probe, tune, refit]
tuned_share: 1
layer_decay: 0.8
learning_rate: 1e-4
num_train_epochs: 3
# Half the pixels for the first half of the steps. Accuracy changed by no more than noise.
early_scale: 0.7
vt:
  # Its modules are new, and its trunk has to learn to serve them.
  layer_decay: 0.7
  learning_rate: 1e-3
  num_train_epochs: 6
