# @package _global_
# The published ImageNet-1k recipe for Swin-B.
defaults:
  - imagenet_tiny
  - override /model: base

train:
  micro_batch_size: 256
mixup:
  # Each GPU drew for its own 64 images.
  group_size: 64
