# @package _global_
# The published SimMIM pre-training of Swin-B on ImageNet-1k, for 100 epochs.
defaults:
  - override /model: base
  - override /data: imagenet
  - override /task: simmim

model:
  window: 6
data:
  image_size: 192
train:
  batch_size: 2048
  micro_batch_size: 128
  epochs: 100
optim:
  lr: ${per_512:2e-4,${train.batch_size}}
schedule:
  warmup_epochs: 10
  warmup_factor: 0.005
  end_factor: 0.05
