"""The parts of `gpuloader.lightning`."""
