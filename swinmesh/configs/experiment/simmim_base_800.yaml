# @package _global_
# The same for 800 epochs.
defaults:
  - override /model: base
  - override /data: imagenet
  - override /task: simmim
  - override /schedule: multistep

model:
  window: 6
data:
  image_size: 192
train:
  batch_size: 2048
  micro_batch_size: 128
  epochs: 800
optim:
  lr: ${per_512:1e-4,${train.batch_size}}
schedule:
  warmup_epochs: 10
  warmup_factor: 0.005
  warmup_mode: overlay
  milestones: [700]
