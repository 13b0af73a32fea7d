# @package _global_
# EfficientTrain++'s recipe for Swin-T, at half the published recipe's compute.
defaults:
  - imagenet_tiny
  - override /curriculum: efficient

model:
  drop_path: ${per_200:0.2,${train.epochs}}
train:
  epochs: 150
  batch_size: 4096
schedule:
  warmup_factor: 0.0
  end_factor: 2.5e-4
mixup:
  # Each GPU drew for the images of its own pass, which at full size were 256.
  group_size: 256
