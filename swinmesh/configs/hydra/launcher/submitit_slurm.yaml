# The name is that of Hydra's plugin, so files that were written for it work. It is not imported.
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher
