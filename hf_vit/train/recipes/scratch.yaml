# Small hybrids from random weights, for a few thousand images.
pretrained: false
effort: full
image_size: 64
drop_path_rate: 0.1
trivial_augment: true
layer_decay: 1
muon: true
learning_rate: 3e-3
weight_decay: 0.1
per_device_train_batch_size: 64
num_train_epochs: 80
vit:
  patch_size: 8
  conv_stem: [32, 64, 128]
  hidden_size: 128
  num_hidden_layers: 3
  num_attention_heads: 4
  mlp_ratio: 2
  positions: sincos
  pooling: mean
linformer:
  patch_size: 8
  conv_stem: [32, 64, 128]
  hidden_size: 128
  num_hidden_layers: 3
  num_attention_heads: 4
  mlp_ratio: 2
  positions: sincos
  pooling: mean
  k: 17
swin:
  patch_size: 8
  conv_stem: [32, 64, 128]
  embed_dim: 96
  depths: [2, 2]
  num_heads: [3, 6]
  mlp_ratio: 2
  window_size: 4
vt:
  embedding_size: 32
  hidden_sizes: [64, 128]
  depths: [2, 2]
