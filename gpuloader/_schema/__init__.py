"""What samples and batches look like. There is no data here."""
