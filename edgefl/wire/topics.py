"""Names of parties, and the topics between them."""

import re

from edgefl_models.errors import EdgeflError

# No device can have either name.
GATEWAY = ""
EVERYONE = "*"

# A topic's last level. A device without a valid certificate reaches only the second.
MAIN = "m"
ENROLMENT = "enrol"
# A split model's calls in training. A process that predicts adds a suffix of its own.
CALLS = "call"

NAME = re.compile(r"[a-z0-9-]{1,63}")


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise EdgeflError(
            f"{name!r} cannot name a device. Use 1 to 63 lower-case letters, digits and hyphens."
        )


def up(fleet: str, device: str, lane: str = MAIN) -> str:
    return f"edgefl/{fleet}/up/{device}/{lane}"


def down(fleet: str, recipient: str, lane: str = MAIN) -> str:
    if recipient == EVERYONE:
        return f"edgefl/{fleet}/all/{lane}"
    return f"edgefl/{fleet}/down/{recipient}/{lane}"


def peer(fleet: str, sender: str, recipient: str, lane: str = MAIN) -> str:
    return f"edgefl/{fleet}/peer/{sender}/{recipient}/{lane}"


def is_call(topic: str) -> bool:
    return topic.split("/")[2:3] == ["peer"] or lane_of(topic).startswith(CALLS)


def lane_of(topic: str) -> str:
    return topic.rpartition("/")[2]


def sender_of(topic: str) -> str:
    """Who claims to have sent a packet. Only its signature proves it."""
    _, _, direction, name, *_ = topic.split("/")
    return name if direction in ("up", "peer") else GATEWAY
