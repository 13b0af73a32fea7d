"""The training step as CUDA graphs, which the host replays instead of launching each kernel."""
