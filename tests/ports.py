"""Ports for the Mosquitto that `init` configures, which listens on two neighbouring ones."""

import random
import socket
from contextlib import suppress

from edgefl.harness.brokers import LOOPBACK

# Above these, the kernel may give a port to any outgoing connection before Mosquitto starts.
BELOW_EPHEMERAL = range(20_000, 32_000, 2)


def first_of_two_free_ports():
    for port in random.SystemRandom().sample(BELOW_EPHEMERAL, 100):
        with (
            suppress(OSError),
            socket.create_server((LOOPBACK, port)),
            socket.create_server((LOOPBACK, port + 1)),
        ):
            return port
    raise AssertionError("no two neighbouring ports are free")
