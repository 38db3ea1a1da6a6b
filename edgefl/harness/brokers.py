"""MQTT brokers on loopback, for simulations and tests."""

import asyncio
import errno
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from edgefl.harness.processes import Child, wait_until
from edgefl_models.errors import EdgeflError

KINDS = ("embedded", "mosquitto", "nats")
LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 60.0

_PROGRAMS = {"mosquitto": "mosquitto", "nats": "nats-server"}
_ANONYMOUS = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}

# The user's own files in the working folder must not shadow a library.
_EMBEDDED = """\
import sys; del sys.path[0]
from edgefl.harness.brokers import serve_embedded
serve_embedded(int(sys.argv[1]))
"""

# Started by root, Mosquitto would become a user that cannot read our files. Others ignore `user`.
_MOSQUITTO = """\
listener {port} {host}
user root
allow_anonymous true
set_tcp_nodelay true
persistence false
"""

_NATS = """\
server_name: edgefl
listen: "{host}:-1"
jetstream {{ store_dir: "{store}" }}
mqtt {{ listen: "{host}:{port}" }}
"""


def serve_embedded(
    port: int, host: str = LOOPBACK, on_ready: Callable[[], object] = lambda: None
) -> None:
    """Runs the embedded broker in this process until SIGTERM or Ctrl-C."""
    _check_free(host, port)
    # amqtt logs a traceback for each client that leaves in the middle of a message.
    for name in ("amqtt", "transitions", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    bind = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # It stores nothing, so it need not wait for its clients, as amqtt's own shutdown does.
    asyncio.run(_serve(bind, on_ready))


def _check_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise EdgeflError(
                f"Port {port} on {host} is in use. Stop what listens there, or choose another "
                "with --port."
            ) from error
        raise EdgeflError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Give an address of this "
            "machine with --host, and a port from 1024 up with --port."
        ) from error


async def _serve(bind: str, on_ready: Callable[[], object]) -> None:
    import amqtt.broker

    class OneConnectionEach(amqtt.broker.Broker):
        """MQTT has a broker cut off a client whose id another takes. amqtt leaves it deaf."""

        async def _delete_session(self, client_id: str) -> None:
            _, earlier = self._sessions.get(client_id, (None, None))
            await super()._delete_session(client_id)
            if earlier:
                await earlier.handle_connection_closed()

    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    listeners = {"default": {"type": "tcp", "bind": bind}}
    broker = OneConnectionEach({"listeners": listeners, "plugins": _ANONYMOUS})
    await broker.start()
    on_ready()
    await stopped.wait()


def program(kind: str) -> str | None:
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    return shutil.which(_PROGRAMS[kind], path=folders) if kind in _PROGRAMS else None


def installed(kind: str) -> bool:
    return kind == "embedded" or program(kind) is not None


def preferred_kind() -> str:
    return "mosquitto" if installed("mosquitto") else "embedded"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0


class Broker:
    """A broker in a child process. `settings` are further lines for Mosquitto's or NATS's file."""

    def __init__(self, kind: str = "embedded", settings: str = "") -> None:
        if kind not in KINDS:
            raise EdgeflError(f'No broker is called "{kind}". Choose from {", ".join(KINDS)}.')
        if not installed(kind):
            raise EdgeflError(
                f"{_PROGRAMS[kind]} is not installed. Install it (on Debian: "
                f"`sudo apt install {_PROGRAMS[kind]}`), or use the embedded broker."
            )
        if settings and kind == "embedded":
            raise EdgeflError("The embedded broker takes no settings. Use mosquitto or nats.")
        self.kind = kind
        self.port = free_port()
        self._settings = settings
        self._running: tuple[Child, tempfile.TemporaryDirectory[str]] | None = None

    @property
    def url(self) -> str:
        return f"mqtt://{LOOPBACK}:{self.port}"

    def __enter__(self) -> "Broker":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Returns once it accepts connections. It keeps its port, and nothing else."""
        if self._running:
            return
        folder = tempfile.TemporaryDirectory(prefix="edgefl-broker-")
        log = Path(folder.name, f"{self.kind}-broker.log")
        child = Child(self._arguments(log.parent), log=log)
        self._running = child, folder
        try:
            wait_until(lambda: is_listening(self.port), [child], timeout_s=START_TIMEOUT_S)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        if self._running:
            (child, folder), self._running = self._running, None
            child.kill()
            folder.cleanup()

    def _arguments(self, folder: Path) -> list[str]:
        if self.kind == "embedded":
            return [sys.executable, "-c", _EMBEDDED, str(self.port)]
        own = (_MOSQUITTO if self.kind == "mosquitto" else _NATS).format(
            host=LOOPBACK, port=self.port, store=folder
        )
        configuration = folder / "broker.conf"
        configuration.write_text(f"{own}{self._settings}\n", encoding="utf-8")
        return [str(program(self.kind)), "-c", str(configuration)]
