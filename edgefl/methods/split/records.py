"""What a device asks of the gateway's part of the model. Fields are only ever appended.

A matrix has a row for each real token, one example after another, so padding never travels.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Count, Record, Text, Token, Version

Format = Literal[1]
Length = Annotated[int, Meta(ge=1, le=8192)]


class Labels(Record, frozen=True):
    """The targets for a tail on the gateway. `in_context` has a bit for each token of a span."""

    targets: tuple[int | float, ...]
    in_context: bytes = b""


class _Tagged(Record, frozen=True):
    format: Format


class Begin(_Tagged, frozen=True, tag="Begin"):
    """A request to start a turn afresh. Nothing of an earlier `attempt` counts after it."""

    attempt: Token
    base: Version


class Forward(_Tagged, frozen=True, tag="Forward"):
    """A micro-batch, after `steps` finished steps. With labels, the gateway also goes backward."""

    attempt: Token
    steps: Count
    share: Annotated[float, Meta(ge=0, le=1)]
    lengths: Annotated[tuple[Length, ...], Meta(min_length=1)]
    hidden: bytes
    labels: Labels | None = None


class Backward(_Tagged, frozen=True, tag="Backward"):
    """A request for the backward pass of the last Forward."""

    attempt: Token
    gradient: bytes


class End(_Tagged, frozen=True, tag="End"):
    """A request to end a turn.

    What the gateway's part learned counts with `update`, or not at all.
    """

    attempt: Token
    steps: Count
    update: Token


class Infer(_Tagged, frozen=True, tag="Infer"):
    """One example, for the release of `version`. A decoder has had `earlier` positions."""

    version: Version
    length: Length
    hidden: bytes
    earlier: Count = 0
    positions: tuple[Count, ...] = ()


Question = Begin | Forward | Backward | End | Infer


class Output(Record, frozen=True):
    """A tensor that the gateway returns."""

    shape: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=3)]
    matrix: bytes


class Response(Record, frozen=True):
    """The gateway's answer to any request.

    `handed_on` is what earlier turns of the round did to the ends. A refusal is `passing` if the
    same work may succeed in another turn.
    """

    format: Format = 1
    outputs: tuple[Output, ...] = ()
    loss: float = 0.0
    handed_on: bytes = b""
    refusal: Text = ""
    passing: bool = False


def read_question(content: bytes) -> Question:
    try:
        return msgspec.msgpack.decode(content, type=Question)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Dropped("misshapen", f"not a valid request: {error}") from error
