"""The `gpuloader` command."""
