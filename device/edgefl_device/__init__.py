"""The device program."""

import os

# Torch's threads would spin while they wait for one that another program has displaced, and a
# board always has other work. A short spin keeps the speed on idle cores; ten times as long a one
# triples a step's time on busy ones. OpenMP reads these once, when torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
