# The fitted head, then every weight.
tuned_share: 1
layer_decay: 0.8
learning_rate: 1e-4
num_train_epochs: 3
