# @package _global_
# The published ImageNet-1k recipe for SwinV2-T, which is V1's at 256 px.
defaults:
  - imagenet_tiny
  - override /model: v2_tiny

train:
  micro_batch_size: 256
