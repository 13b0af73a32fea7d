"""What a run learns: the loss of each sample, and the metrics of an evaluation."""
