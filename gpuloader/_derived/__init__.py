"""From batches back into datasets: `map` and `write`."""
