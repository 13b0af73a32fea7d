_target_: swinmesh.engine.SimMIM
mask_ratio: 0.6
mask_size: null
norm_window: null
