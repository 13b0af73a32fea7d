_target_: swinmesh.engine.schedules.Cosine
end_factor: 0.01
