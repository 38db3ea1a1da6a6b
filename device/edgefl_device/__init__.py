"""The device program."""

import os

# Torch's threads would spin while they wait for one that another program has displaced, and a
# board always has other work. OpenMP reads this once, when torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
