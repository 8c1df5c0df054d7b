"""From samples to checked, unpadded columns."""
