kind: synthetic
