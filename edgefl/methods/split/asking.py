"""Puts a question to the gateway, and reads its response."""

from collections.abc import Callable

import msgspec

from edgefl.methods.split.records import Question, Response
from edgefl.transport.calls.caller import Failure
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import unpack
from edgefl_models.errors import EdgeflError, Unavailable

# Makes one call to the gateway, and returns when it has ended.
Call = Callable[[bytes], bytes | Failure]


class Forgotten(Unavailable):
    """The gateway is there, but no longer knows this caller."""


def ask(call: Call, question: Question) -> Response:
    """Raises Unavailable if asking again may help, and otherwise EdgeflError."""
    outcome = call(msgspec.msgpack.encode(question))
    if isinstance(outcome, Failure):
        kind = Forgotten if outcome is Failure.FORGOTTEN else Unavailable
        raise kind(f"The gateway runs a part of this model, and {outcome.value}.")
    try:
        response = unpack(outcome, Response)
    except Dropped as why:
        raise EdgeflError(f"The gateway's response is unusable: {why}.") from why
    if response.refusal:
        cause = "".join(filter(str.isprintable, response.refusal))
        raise (Unavailable if response.passing else EdgeflError)(f"The gateway refuses: {cause}.")
    return response
