_target_: swinmesh.engine.Classify
