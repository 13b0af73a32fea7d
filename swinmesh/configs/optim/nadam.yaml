_target_: torch.optim.NAdam
betas: [0.9, 0.999]
eps: 1e-8
decoupled_weight_decay: true
