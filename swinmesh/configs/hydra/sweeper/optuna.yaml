defaults:
  - sampler: tpe
  - pruner: median
  - _self_

# The name is that of Hydra's plugin, so files that were written for it work. It is not imported.
_target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
