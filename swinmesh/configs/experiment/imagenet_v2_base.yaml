# @package _global_
# The published ImageNet-1k recipe for SwinV2-B, which is V1's at 256 px.
defaults:
  - imagenet_base
  - override /model: v2_base

train:
  micro_batch_size: 128
