"""Replays one seed, and prints every event."""

import argparse
import sys

from edgefl.harness.rehearsal import BrokenPromise, rehearse

parser = argparse.ArgumentParser("python -m edgefl.harness.rehearsal", description=__doc__)
parser.add_argument("seed", type=int)
try:
    print(rehearse(parser.parse_args().seed, trace=print))
except BrokenPromise as broken:
    sys.exit(str(broken))
