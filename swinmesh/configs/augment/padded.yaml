# The usual one for CIFAR: pad, crop and flip.
defaults:
  - basic

padding: 4
