_target_: swinmesh.engine.schedules.Step
step_size: 30
gamma: 0.1
