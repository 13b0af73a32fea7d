# @package _global_
# Not a published recipe: cifar100_tiny under EfficientTrain++'s curriculum, at half the compute.
defaults:
  - cifar100_tiny
  - override /curriculum: efficient

model:
  drop_path: ${per_200:0.2,${train.epochs}}
train:
  epochs: 150
