# Crop and flip.
rand_ops: 0
erase: 0.0
