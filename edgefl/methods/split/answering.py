"""Turns a request into a reply, whatever is wrong with it."""

import logging
from collections.abc import Callable

import msgspec

from edgefl.methods.split.records import Question, Response, read_question
from edgefl.wire.errors import Dropped
from edgefl.wire.tensors import NotFinite

log = logging.getLogger(__name__)


def answer(request: bytes, serve: Callable[[Question], Response]) -> bytes:
    try:
        response = serve(read_question(request))
    except Dropped as why:
        response = Response(refusal=str(why)[:500])
    except NotFinite as why:
        response = Response(refusal=f"its part has diverged, as {why}. Lower train.lr")
    except Exception as error:  # one device's request must not end the fleet's job
        log.error("a device's call failed: %r", error)
        response = Response(refusal="its part failed, and its log says why")
    return msgspec.msgpack.encode(response)
