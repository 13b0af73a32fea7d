# @package _global_
# The published ImageNet-1k recipe. The rest of it is what the keys default to.
defaults:
  - override /model: tiny
  - override /data: imagenet

train:
  batch_size: 1024
  micro_batch_size: 512
optim:
  lr: ${per_512:5e-4,${train.batch_size}}
schedule:
  warmup_epochs: 20
