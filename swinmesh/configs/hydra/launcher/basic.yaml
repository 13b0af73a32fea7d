# The name is that of Hydra's own launcher, so files that were written for it work. It is not imported.
_target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
