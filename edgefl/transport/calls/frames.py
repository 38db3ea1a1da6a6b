"""The packets of a call. Like every message, they only ever gain fields that have defaults.

The callee gives each caller a *line*, a random token. Calls on a line are numbered and go one at
a time. So nothing recorded on an earlier line, or before a restart, is ever carried out.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from edgefl.wire.envelope import MAX_BODY_BYTES
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Count, Message, Token, by_kind

# Leaves room for a part's other fields, and for a post-quantum seal.
SLICE_BYTES = MAX_BODY_BYTES - 256
MAX_NAMED = 64

Indexes = Annotated[tuple[Count, ...], Meta(max_length=MAX_NAMED)]


class Dial(Message, frozen=True):
    """A caller's request for a line."""

    wire_name = "dial"
    challenge: Token


class Line(Message, frozen=True):
    """The answer to a Dial."""

    wire_name = "line"
    challenge: Token
    line: Token


class Hangup(Message, frozen=True):
    """The callee's word that it does not know this line, nor what was said on it."""

    wire_name = "hangup"
    line: Token


class Part(Message, frozen=True):
    """One packet's slice of a request or a reply."""

    line: Token
    call: Count
    size: Count
    index: Count
    content: bytes


class Request(Part, frozen=True):
    """A part of a request."""

    wire_name = "request"


class Reply(Part, frozen=True):
    """A part of a reply."""

    wire_name = "reply"


class Probe(Message, frozen=True):
    """A question of where a call stands, which also asks for the `wanted` parts of its reply."""

    wire_name = "probe"
    line: Token
    call: Count
    turn: Count
    wanted: Indexes = ()


class CallState(Message, frozen=True):
    """The answer to a Probe.

    Travels behind what was sent before, so whatever has not come by now is lost. `missing` names
    parts of the request. Turn 0 answers no probe: a long request is coming in.
    """

    wire_name = "standing"
    line: Token
    call: Count
    turn: Count
    missing: Indexes = ()
    replied: bool = False


TO_CALLEE = (Dial, Request, Probe)
TO_CALLER = (Line, Hangup, Reply, CallState)
FRAMES = by_kind(*TO_CALLEE, *TO_CALLER)


def part_count(size: int) -> int:
    return max(1, -(-size // SLICE_BYTES))


def parts(
    kind: type[Part], line: bytes, call: int, content: bytes, only: Iterable[int] | None = None
) -> list[Message]:
    every = range(part_count(len(content)))
    return [
        kind(line, call, len(content), at, content[at * SLICE_BYTES : (at + 1) * SLICE_BYTES])
        for at in (every if only is None else only)
        if at in every
    ]


class Reassembly:
    """One request or reply, as its parts come in."""

    def __init__(self, max_bytes: int) -> None:
        self.slices: dict[int, bytes] = {}
        self._max_bytes = max_bytes
        self._size: int | None = None

    def add(self, part: Part) -> bool:
        """Whether the part was new."""
        if part.size > self._max_bytes:
            raise Dropped("oversized", f"{part.size:,} bytes, of at most {self._max_bytes:,}")
        length = min(SLICE_BYTES, part.size - part.index * SLICE_BYTES)
        in_place = part.index < part_count(part.size) and len(part.content) == length
        if not in_place or self._size not in (None, part.size):
            raise Dropped("misshapen", "a part does not fit its call")
        new, self._size = part.index not in self.slices, part.size
        self.slices.setdefault(part.index, part.content)
        return new

    def missing(self) -> tuple[int, ...]:
        """Before any part has come, only the first is known to exist."""
        every = range(part_count(self._size or 0))
        return tuple(index for index in every if index not in self.slices)[:MAX_NAMED]

    def whole(self) -> bytes | None:
        if len(self.slices) < part_count(self._size or 0):
            return None
        return b"".join(self.slices[index] for index in range(len(self.slices)))
