"""Three real NATS nodes on loopback, run from the file that a deployment uses."""

import asyncio
import itertools
import json
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from edgefl.harness.brokers import LOOPBACK, START_TIMEOUT_S, Broker, free_port, program
from edgefl.harness.metered_link import LinkSpeed, MeteredLink
from edgefl.harness.processes import Child, wait_until
from edgefl.harness.proxy import Streams
from edgefl.transport.address import parse_address
from edgefl.transport.connection import BrokerError, Connection

CONFIGURATION = Path(__file__).with_name("nats-cluster.conf")
NODES = 3


class Balancer(MeteredLink):
    """A TCP load balancer, which passes over the ports that refuse. `taken` lists its choices."""

    def __init__(self, ports: Sequence[int]) -> None:
        super().__init__(ports[0], LinkSpeed())
        self.taken: list[int] = []
        self._count, self._ports = len(ports), itertools.cycle(ports)

    async def _connect(self) -> Streams:
        for port in itertools.islice(self._ports, self._count):
            with suppress(ConnectionRefusedError):
                server = Streams(*await asyncio.open_connection(LOOPBACK, port))
                self.taken.append(port)
                return server
        raise ConnectionRefusedError


class NatsCluster:
    """NATS nodes behind a load balancer at `url`. `nodes` has each one by its MQTT port."""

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
                    "DEVICE_PASSWORD": self._password,
                }
                command = [str(program("nats")), "-c", str(CONFIGURATION)]
                self.nodes[port] = Child(command, log=folder / f"nats-{port}.log", env=settings)
                stack.callback(self.nodes[port].kill)
            for port, node in self.nodes.items():
                wait_until(partial(self._is_serving, port), [node], 0.2, START_TIMEOUT_S)
            self.balancer = stack.enter_context(Balancer(list(self.nodes)))
            self.url = self._url(self.balancer.port)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _url(self, port: int) -> str:
        return f"mqtt://fleet:{self._password}@{LOOPBACK}:{port}"

    def _is_serving(self, port: int) -> bool:
        """A node listens before the cluster has elected its leaders."""
        with suppress(BrokerError):
            Connection(parse_address(self._url(port)), "", ["ready"], lambda *_: None).close()
            return True
        return False
