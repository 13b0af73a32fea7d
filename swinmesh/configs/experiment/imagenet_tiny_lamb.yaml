# @package _global_
# NOT a published recipe, and never trained to the end: a starting point for large batches.
defaults:
  - imagenet_tiny
  - override /optim: lamb

train:
  batch_size: 8192
optim:
  lr: 1e-2
  trust_ratio: timm
