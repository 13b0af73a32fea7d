# Training sees each image as evaluation would.
crop: false
flip: 0.0
rand_ops: 0
erase: 0.0
