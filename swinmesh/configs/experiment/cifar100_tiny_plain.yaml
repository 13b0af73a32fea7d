# @package _global_
# OneFlow's CIFAR-100 ablation: the tiny model, with mixup and clipping off.
defaults:
  - cifar100_tiny

mixup:
  enabled: false
train:
  clip_grad: 0.0
