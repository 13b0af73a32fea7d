# @package _global_
# OneFlow's CIFAR-100 ablation: the base model, with mixup and clipping on.
defaults:
  - cifar100_tiny
  - override /model: base
