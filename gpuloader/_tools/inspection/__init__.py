"""What `gpuloader inspect` finds out: `scan.py` looks at every sample, and `summary.py` sums up each field."""
