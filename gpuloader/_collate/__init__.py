"""From indices, or from a list of samples, to a batch."""
