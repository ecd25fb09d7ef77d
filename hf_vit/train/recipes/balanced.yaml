# The fitted head, then the upper blocks, kept only if validation data shows a gain.
tuned_share: 0.34
layer_decay: 0.85
learning_rate: 2e-4
num_train_epochs: 3
