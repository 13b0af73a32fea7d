_target_: optuna.samplers.TPESampler
