# @package _global_
# Handwritten digits, offline, in a minute or two on a CPU.
defaults:
  - override /model: micro
  - override /data: digits
  - override /augment: basic

data:
  image_size: 16
augment:
  crop_scale: [0.8, 1.0]
  flip: 0.0
mixup:
  enabled: false
train:
  batch_size: 64
  epochs: 20
  eval_every: 5
optim:
  lr: 1e-3
schedule:
  warmup_fraction: 0.1
