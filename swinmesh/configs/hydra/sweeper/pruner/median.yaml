_target_: optuna.pruners.MedianPruner
