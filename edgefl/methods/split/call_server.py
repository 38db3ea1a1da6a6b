"""Answers devices' calls on the gateway's part of the model, apart from the network loop.

A *caller* is "DEVICE/LANE": a device's training, or one of its processes that predict.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import msgspec

from edgefl.methods.split.copies import Copies
from edgefl.methods.split.crossing import Crossing
from edgefl.methods.split.gateway_client import call_channel
from edgefl.methods.split.inference import Inference
from edgefl.methods.split.records import Infer, Question, Response, read_question
from edgefl.methods.split.settings import SplitSettings
from edgefl.roles.gateway import GatewayContext
from edgefl.transport.calls.calling import Calling
from edgefl.transport.calls.frames import TO_CALLEE
from edgefl.transport.link import Packet
from edgefl.wire import topics
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import PublicKeys
from edgefl.wire.messages import Message
from edgefl.wire.tensors import NotFinite

MAX_CALLERS_PER_DEVICE = 8
IDLE_CALLER_S = 600.0


class CallServer:
    """The server of devices' calls. Only `_serve` and `seal` run on other threads."""

    def __init__(
        self,
        context: GatewayContext,
        crossing: Crossing,
        copies: Copies | None,
        inference: Inference,
        publish: Callable[[str, bytes], object],
    ) -> None:
        self._store, self._fleet, self._link_publish = context.store, context.fleet, publish
        self._copies, self._inference = copies, inference
        self._keys: dict[str, PublicKeys] = {}
        self._channel = call_channel(
            context.fleet, topics.GATEWAY, context.identity, context.package_hash, TO_CALLEE
        )
        self._channel.keys = self._keys
        self._heard_at: dict[str, float] = {}  # the longest silent comes first
        self._idle_s = max(IDLE_CALLER_S, context.job.round.deadline_s)
        self._lanes: Counter[str] = Counter()
        self._sent_bytes = self._counted_bytes = 0
        self._calling = Calling(
            self,
            self._publish,
            self._serve,
            max_bytes=crossing.max_request_bytes,
            patience_s=SplitSettings.of(context.job).patience_s,
            workers=os.cpu_count() or 1,
        )

    def receive(self, packet: Packet) -> None:
        """Raises Dropped."""
        device, lane = topics.sender_of(packet.topic), topics.lane_of(packet.topic)
        if not topics.NAME.fullmatch(lane):
            raise Dropped("misshapen", "its topic names no caller")
        if (known := self._store.registration(device)) and known.keys and not known.bar:
            self._keys[device] = known.keys
        caller = f"{device}/{lane}"
        self._calling.receive(caller, packet.payload)
        self._note(caller, device)

    def take_sent_bytes(self) -> int:
        """Those sent in training since it was last asked."""
        before, self._counted_bytes = self._counted_bytes, self._sent_bytes
        return self._counted_bytes - before

    def on_tick(self, now: float) -> None:
        while (caller := next(iter(self._heard_at), None)) and (
            now - self._heard_at[caller] > self._idle_s
        ):
            self._forget(caller)

    def close(self) -> None:
        self._calling.close(wait=True)

    def open(self, sender: str, packet: bytes) -> Message:
        return self._channel.open(_device_of(sender), packet)

    def seal(self, recipient: str, message: Message) -> bytes:
        return self._channel.seal(_device_of(recipient), message)

    def _note(self, caller: str, device: str) -> None:
        if self._heard_at.pop(caller, None) is None:
            if self._lanes[device] >= MAX_CALLERS_PER_DEVICE:
                others = (each for each in self._heard_at if each != f"{device}/{topics.CALLS}")
                self._forget(next(each for each in others if _device_of(each) == device))
            self._lanes[device] += 1
        self._heard_at[caller] = time.monotonic()

    def _forget(self, caller: str) -> None:
        del self._heard_at[caller]
        self._lanes[_device_of(caller)] -= 1
        self._calling.hang_up_on(caller)
        self._inference.forget(caller)

    def _publish(self, caller: str, packet: bytes) -> None:
        device, _, lane = caller.partition("/")
        self._link_publish(topics.down(self._fleet, device, lane), packet)
        self._sent_bytes += len(packet) * (lane == topics.CALLS)

    def _serve(self, caller: str, request: bytes) -> bytes:
        return answer(request, partial(self._respond, caller))

    def _respond(self, caller: str, question: Question) -> Response:
        if isinstance(question, Infer):
            return self._inference.serve(caller, question)
        if self._copies is None:
            return Response(refusal="the fleet has a new job", passing=True)
        return self._copies.serve(_device_of(caller), question)


def _device_of(caller: str) -> str:
    return caller.partition("/")[0]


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
