kind: cifar10
crop_pct: 1.0
mean: [0.4914, 0.4822, 0.4465]
std: [0.247, 0.243, 0.261]
