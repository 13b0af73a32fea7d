kind: digits
crop_pct: 1.0
mean: [0.305, 0.305, 0.305]
std: [0.376, 0.376, 0.376]
holdout: 0.2
