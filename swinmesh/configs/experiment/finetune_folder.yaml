# @package _global_
# Published weights on a few hundred or thousand images of your own, one folder per class.
defaults:
  - override /model: tiny
  - override /data: folder
  - override /augment: basic

model:
  drop_path: 0.1
  weights: ${published_weights:${model.name}}
  pretrained_window: ${published_windows:${model.weights}}
augment:
  crop_scale: [0.5, 1.0]
mixup:
  enabled: false
train:
  batch_size: 32
  epochs: 15
optim:
  lr: 5e-4
  layer_decay: 0.8
schedule:
  warmup_fraction: 0.1
