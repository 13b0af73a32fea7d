"""How `model.kernels=auto` builds, checks and times the back ends, and stores the result."""
