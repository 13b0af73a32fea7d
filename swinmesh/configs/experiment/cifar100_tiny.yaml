# @package _global_
# OneFlow's CIFAR-100 ablation: the ImageNet recipe at 224 px, with mixup and clipping on.
defaults:
  - override /model: tiny
  - override /data: cifar100

data:
  crop_pct: 0.875
train:
  batch_size: 256
  micro_batch_size: 256
mixup:
  # Eight GPUs each drew for their own 32 images.
  group_size: 32
schedule:
  warmup_epochs: 20
