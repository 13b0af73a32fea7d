# Later entries win. `schema` is the defaults of the settings classes.
defaults:
  - schema
  - model: tiny
  - data: synthetic
  - augment: swin
  - task: classify
  - optim: adamw
  - schedule: cosine
  - curriculum: none
  - experiment: null
  - _self_
