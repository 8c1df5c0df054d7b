"""What `gpuloader inspect` finds out about a dataset, and how it shows it."""
