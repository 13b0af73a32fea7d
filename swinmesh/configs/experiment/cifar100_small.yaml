# @package _global_
# OneFlow's CIFAR-100 ablation: the small model, with mixup and clipping on.
defaults:
  - cifar100_tiny
  - override /model: small
