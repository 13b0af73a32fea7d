"""Process groups, the mesh and sharding."""
