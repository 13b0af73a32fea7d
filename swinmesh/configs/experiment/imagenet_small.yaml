# @package _global_
# The published ImageNet-1k recipe for Swin-S.
defaults:
  - imagenet_tiny
  - override /model: small

train:
  micro_batch_size: 256
