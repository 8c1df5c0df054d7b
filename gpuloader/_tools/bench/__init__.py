"""What `gpuloader bench` measures, and how."""
