"""What the gateway and the devices of a pool tell each other. Fields are only ever appended."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from edgefl.methods.pooled_experts.model.layout import Expert
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Key, PublicKeys
from edgefl.wire.messages import Count, Record, Text

# For each layer, the host of each expert.
ExpertPlacement = tuple[tuple[str, ...], ...]
Format = Literal[1]


class Peer(Record, frozen=True):
    """A device in the pool. `turns` counts those that its backbone has been through."""

    keys: PublicKeys
    present: bool
    turns: Count = 0


class Pool(Record, frozen=True):
    """The pool as the gateway announces it with every notice. `turn` names who trains now."""

    format: Format
    placement: ExpertPlacement
    peers: dict[str, Peer]
    turn: str

    @property
    def hosts(self) -> set[str]:
        return {host for layer in self.placement for host in layer}

    @property
    def present(self) -> set[str]:
        return {name for name, peer in self.peers.items() if peer.present}

    def experts_of(self, host: str) -> list[Expert]:
        return [
            Expert(layer, number)
            for layer, hosts in enumerate(self.placement)
            for number, name in enumerate(hosts)
            if name == host
        ]


class TurnReport(Record, frozen=True):
    """An update's payload. `silent` names the hosts that stopped answering during the turn."""

    format: Format
    backbone_sha256: Key
    turns: Annotated[int, Meta(ge=0, le=2**50)]
    moved_bytes: Annotated[int, Meta(ge=0, le=2**50)]
    silent: tuple[Text, ...]


# From one device to another. A matrix is in the format of edgefl.wire.tensors.


class Begin(Record, frozen=True, tag=1):
    """A request for the host's experts for a turn. It drops any gradient not yet applied."""

    round: Annotated[int, Meta(ge=1, le=2**62)]


class Forward(Record, frozen=True, tag=2):
    """A request to run a layer's experts. `counts` says how many rows, in order, are for each."""

    ticket: Count
    layer: Count
    counts: dict[Count, Annotated[int, Meta(ge=1, le=2**31)]]
    rows: bytes


class Backward(Record, frozen=True, tag=3):
    """A request for the backward pass of an earlier Forward."""

    ticket: Count
    gradient: bytes


class Apply(Record, frozen=True, tag=4):
    """A request to end a step. Every host has by now given all its gradients."""


class Collect(Record, frozen=True, tag=5):
    """A request for an expert's weights. Without one, only whether the host would give them."""

    expert: tuple[Count, Count] | None = None


class Borrow(Record, frozen=True, tag=6):
    """A request for the backbone and Adam's state of it, in a job that relays it."""


Question = Begin | Forward | Backward | Apply | Collect | Borrow


class Response(Record, frozen=True):
    """A host's answer to any request."""

    matrices: tuple[bytes, ...] = ()
    refusal: Text = ""


def pack(record: Record) -> bytes:
    return msgspec.msgpack.encode(record)


def read_question(content: bytes) -> Question:
    try:
        return msgspec.msgpack.decode(content, type=Question)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Dropped("misshapen", f"not a valid request: {error}") from error
