# @package _global_
# The published ImageNet-1k recipe for SwinV2-S, which is V1's at 256 px.
defaults:
  - imagenet_small
  - override /model: v2_small

train:
  micro_batch_size: 128
