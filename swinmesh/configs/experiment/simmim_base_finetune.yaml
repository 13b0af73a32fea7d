# @package _global_
# The published fine-tuning after simmim_base. After simmim_base_800, set optim.layer_decay=0.8.
defaults:
  - override /model: base
  - override /data: imagenet

model:
  weights: ???
  drop_path: 0.1
train:
  batch_size: 2048
  micro_batch_size: 128
  epochs: 100
optim:
  lr: ${per_512:1.25e-3,${train.batch_size}}
  layer_decay: 0.9
schedule:
  warmup_epochs: 20
  warmup_factor: 2e-4
  end_factor: 2e-4
