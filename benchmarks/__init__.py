"""Speed and memory. Run one as `python -m benchmarks.NAME`, or all with `make bench`."""

import os

# Before numpy or torch loads: every figure is for one math thread.
for _name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[_name] = "1"
