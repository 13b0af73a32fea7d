# @package _global_
# SimMIM pre-training on some thousands of unlabelled images of your own.
defaults:
  - override /model: tiny
  - override /data: folder
  - override /task: simmim

train:
  batch_size: 128
  epochs: 100
optim:
  lr: 4e-4
schedule:
  warmup_fraction: 0.1
