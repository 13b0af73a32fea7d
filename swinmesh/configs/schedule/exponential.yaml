_target_: swinmesh.engine.schedules.Exponential
gamma: 0.98
