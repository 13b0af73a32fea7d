_target_: swinmesh.engine.Lamb
betas: [0.9, 0.999]
eps: 1e-8
trust_ratio: oneflow
