"""Three real NATS nodes on loopback, run from the file that a deployment uses."""

import json
import secrets
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from edgefl.harness.balancer import Balancer
from edgefl.harness.brokers import LOOPBACK, START_TIMEOUT_S, Broker, free_port, program
from edgefl.harness.processes import Child
from edgefl.transport.address import parse_address
from edgefl.transport.connection import BrokerError, Connection
from edgefl_models.errors import EdgeflError

CONFIGURATION = Path(__file__).with_name("nats-cluster.conf")
NODES = 3


class NatsCluster:
    """Clients connect to `url`, a load balancer. A node goes by its MQTT port."""

    def __init__(self) -> None:
        Broker("nats")  # says how to install it
        self.nodes: dict[int, Child] = {}
        self._password = f"p{secrets.token_hex(8)}"  # NATS would read a leading digit as a number

    def __enter__(self) -> "NatsCluster":
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefl-nats-")))
            peers = {free_port(): f"{LOOPBACK}:{free_port()}" for _ in range(NODES)}
            routes = [f"nats://peer:{self._password}@{peer}" for peer in peers.values()]
            for port, peer in peers.items():
                settings = {
                    "NODE": f"node-{port}",
                    "STORE": json.dumps(str(folder / str(port))),
                    "MQTT": f"{LOOPBACK}:{port}",
                    "PEER": peer,
                    "PEERS": json.dumps(routes),
                    "PEER_PASSWORD": self._password,
                    "FLEET_PASSWORD": self._password,
                }
                command = [str(program("nats")), "-c", str(CONFIGURATION)]
                self.nodes[port] = Child(command, log=folder / f"{port}.log", env=settings)
                stack.callback(self.nodes[port].kill)
            for port in self.nodes:
                self._wait_until_serving(port)
            self.balancer = stack.enter_context(Balancer(list(self.nodes)))
            self.url = self._url(self.balancer.port)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _url(self, port: int) -> str:
        return f"mqtt://fleet:{self._password}@{LOOPBACK}:{port}"

    def _wait_until_serving(self, port: int) -> None:
        """A node listens before the cluster has elected its leaders."""
        node, deadline = self.nodes[port], time.monotonic() + START_TIMEOUT_S
        while node.process.poll() is None and time.monotonic() < deadline:
            try:
                Connection(parse_address(self._url(port)), "", ["ready"], lambda *_: None).close()
                return
            except BrokerError:
                time.sleep(0.2)
        raise EdgeflError(f"A NATS node did not start. Its log ends:\n{node.last_words()}")
