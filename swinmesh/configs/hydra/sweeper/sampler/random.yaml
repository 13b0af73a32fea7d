_target_: optuna.samplers.RandomSampler
