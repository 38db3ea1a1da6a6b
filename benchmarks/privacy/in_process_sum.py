"""One attempt at secure aggregation, all in this process, with devices lost on purpose."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.base import FULL_LEVELS
from edgefl.privacy.secure_aggregation.client import MaskingClient
from edgefl.privacy.secure_aggregation.records import AskUpdate, Phase, Refused, Reply
from edgefl.privacy.secure_aggregation.server import MaskingServer
from edgefl.wire.keys import Identity

PHASES: tuple[Phase, ...] = get_args(Phase)


class InProcessSum:
    """A masking server and its clients. It never gives up, so only they stop a small sum."""

    def __init__(self, size: int, length: int, threshold: int = 3, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        self.collector = MaskingServer(length)
        self.present = [f"device-{number}" for number in range(size)]
        self.identities = {name: Identity.generate() for name in self.present}
        self.vectors = {
            name: random.integers(-FULL_LEVELS, FULL_LEVELS + 1, length, np.int32)
            for name in self.present
        }
        self.devices = {
            name: MaskingClient(self.collector.attempt, identity, threshold)
            for name, identity in self.identities.items()
        }
        self.counted: list[str] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @property
    def plain_sum(self) -> NDArray[np.int64]:
        return np.sum([self.vectors[name] for name in self.counted], axis=0, dtype=np.int64)

    def run(self, lost: Mapping[Phase, Collection[str]]) -> NDArray[np.int32] | None:
        """`lost` names the devices that fall silent as each phase begins."""
        for phase in PHASES:
            self.play(lost.get(phase, ()))
        if not (self.counted and self.collector.can_unmask):
            return None
        return self.collector.unmask(len(self.devices))

    def play(self, lost: Collection[str] = ()) -> None:
        """Plays this phase, and opens the next."""
        collector = self.collector
        self.present = [name for name in self.present if name not in lost and self._answers(name)]
        if collector.phase == "keys":
            collector.ask_shares(self.present)
        elif collector.phase == "shares":
            collector.ask_updates(dict.fromkeys(self.present, 1), FULL_LEVELS)
        elif collector.phase == "update":
            self.counted = self.present
            collector.ask_consent()
        elif collector.phase == "consent":
            collector.ask_reveal()

    def _answers(self, name: str) -> bool:
        device, request = self.devices[name], self.collector.request(name)
        started = time.process_time()
        try:
            reply = device.answer(request)
            sent = device.mask(self.vectors[name]) if isinstance(request, AskUpdate) else b""
        except Refused:
            return False
        self.seconds[name] += time.process_time() - started
        if isinstance(reply, Reply):
            self.collector.take(name, self.identities[name].public.signing, reply)
        else:
            self.collector.add(name, sent)
        return True
