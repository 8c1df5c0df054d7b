"""From sample indices to a batch."""
