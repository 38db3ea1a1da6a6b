"""Whether a broker will carry a fleet."""

import queue
import secrets
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Literal

from msgspec import Struct

from edgefl.transport.address import Address, parse_address
from edgefl.transport.connection import BrokerError, Connection
from edgefl.transport.transfers import WINDOW
from edgefl.wire.envelope import MAX_PACKET_BYTES

_NUMBER_BYTES = 4
# Time allowed for a payload, on top of the timeout: a slow cellular link, there and back.
_SLOWEST_BYTES_PER_S = 5000
_MARKERS = 3

CHECKS = ("connection", "tls", "login", "topics", "payload", "drops", "round_trip", "throughput")
# What a gateway meets when this many devices answer at once.
BURST = 200
LARGER_PAYLOADS = (120 * 1024, 250 * 1024, 1000 * 1024)

_TITLES = {"tls": "TLS", "payload": "largest payload", "drops": "silent drops"}
_ATTEMPTS = 3


class BrokerProbe:
    """Two clients that send numbered messages through a broker, and leave no trace on it."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.fleet = f"check-{secrets.token_hex(4)}"
        self.topics = [
            f"edgefl/{self.fleet}/{kind}/m" for kind in ("up/a", "down/a", "all", "peer/a/b")
        ]
        self._address = address
        self._timeout_s = timeout_s
        self._arrivals: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._count = 0
        self._clients: list[Connection] = []

    @property
    def is_cut(self) -> bool:
        return any(client.lost.is_set() for client in self._clients)

    def connect(self) -> None:
        self.close()
        filters = [topic.removesuffix("m") + "#" for topic in self.topics]
        for role, subscriptions in (("s", []), ("r", filters)):
            name = f"{self.fleet}-{role}"
            self._clients.append(Connection(self._address, name, subscriptions, self._on_packet))

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()

    def carry(self, sizes: Sequence[int], topics: Sequence[str] = ()) -> list[bool]:
        """Sends a message of each size at once, and says which arrived unchanged.

        Small markers follow them. A broker keeps order, so a marker's arrival ends the wait.
        """
        if self.is_cut:
            self.connect()
        pairs = zip(topics or self.topics[:1] * len(sizes), sizes, strict=True)
        sent = [self._send(topic, size) for topic, size in pairs]
        missing = set(sent)
        markers: set[bytes] = set()

        def ended(payload: bytes) -> bool:
            missing.discard(payload)
            return not missing or payload in markers

        # Markers go only after a pause, as a full queue would drop them too.
        wait_s = self._timeout_s + sum(sizes) / _SLOWEST_BYTES_PER_S
        for pause_s in (0.05, self._timeout_s / _MARKERS, self._timeout_s / _MARKERS, wait_s):
            if self._wait(ended, pause_s):
                break
            if len(markers) < _MARKERS:
                markers.add(self._send(self.topics[0], 0))
        if missing:
            # Order holds only within a topic.
            self._wait(lambda payload: ended(payload) and not missing, self._timeout_s / 50)
        return [payload not in missing for payload in sent]

    def _on_packet(self, topic: str, payload: bytes) -> None:
        self._arrivals.put(payload)

    def _send(self, topic: str, size: int) -> bytes:
        self._count += 1
        filling = secrets.token_bytes(max(0, size - _NUMBER_BYTES))
        payload = self._count.to_bytes(_NUMBER_BYTES, "big") + filling
        self._clients[0].publish(topic, payload)
        return payload

    def _wait(self, ended: Callable[[bytes], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                if ended(self._arrivals.get(timeout=0.01)):
                    return True
            except queue.Empty:
                if self.is_cut:
                    return True
        return False


class Check(Struct, frozen=True):
    """One check's result. `value` is in bytes, messages lost, seconds or bytes a second."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str | None = None
    value: float | None = None


class BrokerReport(Struct, frozen=True, kw_only=True):
    """The results of all checks of one broker."""

    format: int = 1
    url: str
    ok: bool
    checks: list[Check]


def _connecting(address: Address, error: BrokerError | None) -> Iterator[Check]:
    failed = {"dns": "connection"}.get(error.stage, error.stage) if error else None
    who = f'as "{address.username}"' if address.username else "without a password"
    passed = [
        Check("connection", "ok", f"reached {address.host}, port {address.port}"),
        Check("tls", "ok", "its certificate is trusted")
        if address.tls
        else Check("tls", "skipped", "not used; a fleet's messages are sealed even so"),
        Check("login", "ok", f"accepted {who}"),
    ]
    for check in passed:
        if check.name == failed:
            break
        yield check
    if error:
        yield Check(str(failed), "failed", error.cause, error.fix)


def _topics(probe: BrokerProbe) -> Check:
    denied = probe.topics
    for _ in range(_ATTEMPTS):
        arrived = probe.carry([0] * len(denied), denied)
        denied = [topic for topic, came in zip(denied, arrived, strict=True) if not came]
        if not denied:
            return Check("topics", "ok", f"may publish and subscribe under edgefl/{probe.fleet}/")
        if len(denied) == len(probe.topics):
            break
    fix = (
        "Let this user publish and subscribe under edgefl/#. In Mosquitto's acl_file: "
        "topic readwrite edgefl/#"
    )
    return Check("topics", "failed", f"nothing came through {', '.join(denied)}", fix)


def _fits(probe: BrokerProbe, size: int) -> bool:
    """Tries again after a silent drop, which may have had another cause."""
    for _ in range(_ATTEMPTS):
        if probe.carry([size])[0]:
            return True
        if probe.is_cut:
            break
    return False


def _payload(probe: BrokerProbe) -> Check:
    start = time.monotonic()
    if _fits(probe, largest := MAX_PACKET_BYTES):
        is_fast = time.monotonic() - start < 0.5
        for size in LARGER_PAYLOADS if is_fast else ():
            if not probe.carry([size])[0]:
                break
            largest = size
        detail = f"at least {largest:,} bytes; a fleet needs {MAX_PACKET_BYTES:,}"
        return Check("payload", "ok", detail, value=largest)
    fate = "cuts the connection" if probe.is_cut else "is dropped without notice"
    fits, too_large = 0, MAX_PACKET_BYTES
    while too_large - fits > 256:
        middle = (fits + too_large) // 2
        fits, too_large = (middle, too_large) if probe.carry([middle])[0] else (fits, middle)
    detail = f"about {fits:,} bytes; a larger one {fate}, and a fleet needs {MAX_PACKET_BYTES:,}"
    fix = (
        "Raise the broker's limit to 65536 or more: max_packet_size and message_size_limit in "
        "Mosquitto, max_payload in NATS."
    )
    return Check("payload", "failed", detail, fix, fits)


def _drops(probe: BrokerProbe, largest: int) -> Check:
    lost = probe.carry([min(256, largest)] * BURST).count(False)
    if not lost:
        return Check("drops", "ok", f"none in a burst of {BURST} messages", value=0)
    fix = (
        "Raise the broker's queue and rate limits: in Mosquitto, max_queued_messages to 1000 or "
        "more, and max_queued_bytes to 0. A fleet repairs losses, but slowly."
    )
    how = "were lost when the connection was cut" if probe.is_cut else "never arrived intact"
    return Check("drops", "failed", f"{lost} of a burst of {BURST} messages {how}", fix, lost)


def _timed(probe: BrokerProbe, sizes: list[int]) -> list[tuple[int, float]]:
    """Messages carried and seconds taken, for up to 8 bursts or 2 seconds."""
    bursts: list[tuple[int, float]] = []
    while len(bursts) < 8 and sum(seconds for _, seconds in bursts) < 2:
        if probe.is_cut:
            probe.connect()
        start = time.monotonic()
        bursts.append((sum(probe.carry(sizes)), time.monotonic() - start))
    return bursts


def _silent(name: str) -> Check:
    return Check(name, "failed", "no message arrived", "Check the broker's log and the network.")


def _round_trip(probe: BrokerProbe) -> Check:
    if not (times := [seconds for carried, seconds in _timed(probe, [0]) if carried]):
        return _silent("round_trip")
    seconds = statistics.median(times)
    return Check("round_trip", "ok", f"{seconds * 1e3:,.1f} ms, client to client", value=seconds)


def _throughput(probe: BrokerProbe, largest: int) -> Check:
    carried, seconds = map(sum, zip(*_timed(probe, [largest] * WINDOW), strict=True))
    if not carried:
        return _silent("throughput")
    rate = carried * largest / seconds
    return Check("throughput", "ok", f"{rate / 1e3:,.0f} KB a second", value=rate)


def _checks(address: Address, probe: BrokerProbe) -> Iterator[Check]:
    try:
        probe.connect()
    except BrokerError as error:
        yield from _connecting(address, error)
        return
    yield from _connecting(address, None)
    yield (topics := _topics(probe))
    if topics.status == "ok":
        yield (payload := _payload(probe))
        largest = min(MAX_PACKET_BYTES, int(payload.value or 0))
        yield _drops(probe, largest)
        yield _round_trip(probe)
        yield _throughput(probe, largest)


def check_broker(
    url: str,
    *,
    authority: str = "",
    client_files: tuple[str, str] = ("", ""),
    timeout_s: float = 10.0,
) -> BrokerReport:
    """`authority` holds PEM certificates to trust in place of the system's."""
    address = parse_address(url, authority)._replace(
        certificate=client_files[0], key=client_files[1]
    )
    checks: list[Check] = []
    with closing(BrokerProbe(address, timeout_s)) as probe:
        try:
            for check in _checks(address, probe):
                checks.append(check)
        except BrokerError as error:
            cause = f"the connection was lost, and then {error.cause}"
            checks.append(Check(CHECKS[len(checks)], "failed", cause, error.fix))
    checks += [Check(name, "skipped", "needs the checks above") for name in CHECKS[len(checks) :]]
    ok = all(check.status != "failed" for check in checks)
    return BrokerReport(url=str(address), ok=ok, checks=checks)


def describe(report: BrokerReport) -> str:
    lines = []
    for check in report.checks:
        title = _TITLES.get(check.name, check.name.replace("_", " "))
        status = check.status.upper() if check.fix else check.status
        lines.append(f"{status:8} {title:16} {check.detail}")
        if check.fix:
            lines.append(textwrap.indent(textwrap.fill(f"Fix: {check.fix}", 74), " " * 26))
    verdict = "will carry a fleet" if report.ok else "is not ready for a fleet"
    return "\n".join([*lines, "", f"{report.url} {verdict}."])
