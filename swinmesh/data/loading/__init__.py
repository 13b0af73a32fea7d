"""From sample numbers to uint8 batches: the sampler, the workers and the two loaders."""
