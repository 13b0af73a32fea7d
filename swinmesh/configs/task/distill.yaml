_target_: swinmesh.engine.Distill
mode: soft
alpha: 0.5
temperature: 1.0
