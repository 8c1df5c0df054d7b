"""The benchmark behind `gpuloader bench`. Start at `compare.py`."""
