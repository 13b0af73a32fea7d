# @package _global_
# cifar10_micro for half the compute, changed as EfficientTrain++ changes the ImageNet recipe.
defaults:
  - cifar10_micro
  - override /curriculum: efficient

model:
  # The authors' rule gives half the compute three quarters of the rate.
  drop_path: 0.075
train:
  epochs: 1.5
schedule:
  # As many steps as cifar10_micro's.
  warmup_epochs: 0.3
