# @package _global_
# EfficientTrain++'s recipe for Swin-B, at half the published recipe's compute.
defaults:
  - imagenet_tiny_fast
  - override /model: base

model:
  drop_path: ${per_200:0.5,${train.epochs}}
train:
  micro_batch_size: 256
mixup:
  group_size: 128
