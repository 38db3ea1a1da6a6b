"""What a device tells the operator about itself."""

import resource
import secrets
import sys

from edgefl.wire.messages import Vitals
from edgefl_device.allowance import temperature_c

# Lets the gateway tell a restart from a second copy of this device.
_RUN = secrets.token_bytes(4)


def read_vitals(validates: bool, examples_per_s: int | None) -> Vitals:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return Vitals(_RUN, validates, examples_per_s, peak // 10**6, round(temperature_c()) or None)
