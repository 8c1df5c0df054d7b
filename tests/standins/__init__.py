"""Stand-ins that let the CUDA path run with no GPU. docs/verification.md says what each can and cannot show."""

import os

SIMULATED = "GPULOADER_TESTS_SIMULATED" in os.environ
"""Whether this is a process in which the whole suite sees the stand-in GPU. See tests/test_simulated.py."""
