"""Runs the model: the only service that imports torch."""

import os

# OpenMP reads these once, as torch loads. By default a waiting thread spins for milliseconds, which on a
# busy machine keeps the thread that it waits for off the core. This still spans the gap between two kernels.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
