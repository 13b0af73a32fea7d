_target_: swinmesh.engine.schedules.Polynomial
end_factor: 0.01
power: 1.0
period: null
cycle: false
