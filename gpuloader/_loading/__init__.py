"""The parts of `DataLoader`: its additions, where batches come from, and one pass over them."""
