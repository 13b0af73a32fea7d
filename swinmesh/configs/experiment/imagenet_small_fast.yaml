# @package _global_
# EfficientTrain++'s recipe for Swin-S, at half the published recipe's compute.
defaults:
  - imagenet_tiny_fast
  - override /model: small

model:
  drop_path: ${per_200:0.3,${train.epochs}}
train:
  micro_batch_size: 256
mixup:
  group_size: 128
