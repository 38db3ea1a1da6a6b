"""The broker that needs no installation."""

import asyncio
import errno
import logging
import signal
import socket
from collections.abc import Callable

from amqtt.broker import Broker

from edgefl_models.errors import EdgeflError

_ANONYMOUS = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}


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
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    listeners = {"default": {"type": "tcp", "bind": bind}}
    broker = Broker({"listeners": listeners, "plugins": _ANONYMOUS})
    await broker.start()
    on_ready()
    await stopped.wait()


def serve(port: int, host: str, on_ready: Callable[[], object]) -> None:
    _check_free(host, port)
    # amqtt logs a traceback for each client that leaves in the middle of a message.
    for name in ("amqtt", "transitions", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    bind = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # It stores nothing, so it need not wait for its clients, as amqtt's own shutdown does.
    asyncio.run(_serve(bind, on_ready))
