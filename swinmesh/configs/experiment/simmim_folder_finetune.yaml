# @package _global_
# Fine-tuning after simmim_folder, on the images that have labels.
defaults:
  - override /model: tiny
  - override /data: folder
  - override /augment: basic

model:
  weights: ???
  drop_path: 0.1
augment:
  crop_scale: [0.5, 1.0]
mixup:
  enabled: false
train:
  batch_size: 32
  epochs: 50
optim:
  lr: 1e-3
  layer_decay: 0.9
schedule:
  warmup_fraction: 0.1
