# @package _global_
# Three epochs of CIFAR-10 with the micro model: a real run that a CPU can finish.
defaults:
  - override /model: micro
  - override /data: cifar10
  - override /augment: padded

mixup:
  enabled: false
train:
  epochs: 3
optim:
  lr: 1e-3
schedule:
  warmup_fraction: 0.1
