_target_: swinmesh.engine.schedules.MultiStep
milestones: [150, 225]
gamma: 0.1
