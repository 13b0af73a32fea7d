# @package _global_
# The official fine-tuning from 224 px and window 7 to 384 px and window 12, on ImageNet.
defaults:
  - override /model: base
  - override /data: imagenet

model:
  window: 12
  weights: ${published_weights:${model.name}}
  pretrained_window: ${published_windows:${model.weights}}
data:
  image_size: 384
  crop_pct: 1.0
  crop_mode: squash
train:
  batch_size: 1024
  micro_batch_size: 64
  epochs: 30
optim:
  lr: ${per_512:2e-5,${train.batch_size}}
  weight_decay: 1e-8
schedule:
  warmup_epochs: 5
