# @package _global_
# cifar10_micro for half the compute, by starting at 16 px.
defaults:
  - cifar10_micro
  - override /curriculum: efficient

train:
  epochs: 1.5
