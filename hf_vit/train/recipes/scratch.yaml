# Small models from random weights, for a few thousand images.
pretrained: false
effort: full
image_size: 64
drop_path_rate: 0.1
trivial_augment: true
layer_decay: 1
learning_rate: 1e-3
weight_decay: 0.05
per_device_train_batch_size: 64
num_train_epochs: 100
vit:
  patch_size: 8
  hidden_size: 128
  num_hidden_layers: 6
  num_attention_heads: 4
  positions: sincos
  pooling: mean
linformer:
  patch_size: 8
  hidden_size: 128
  num_hidden_layers: 6
  num_attention_heads: 4
  positions: sincos
  pooling: mean
  k: 17
swin:
  embed_dim: 48
  depths: [2, 2, 4]
  num_heads: [2, 4, 8]
  window_size: 4
