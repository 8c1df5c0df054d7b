"""The `gpuloader` command: its parsing and printing in `cli/`, and the work that it does."""
