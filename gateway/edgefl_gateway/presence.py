"""What the gateway notices about devices beyond the round's rules, for the operator's eyes."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

from edgefl.wire.messages import Hello, Message, Status

log = logging.getLogger(__name__)

# A few messages of a run that has ended may still be on their way.
RETURNS_OF_A_CLONE = 3
CLONE_FORGOTTEN_AFTER_S = 86_400


@dataclass
class Presence:
    """When a device was last heard, and whether two copies of it are running."""

    last_seen: float = 0.0
    runtime: str = ""
    runs: deque[bytes] = field(default_factory=lambda: deque(maxlen=8))
    returns: int = 0
    cloned_at: float | None = None

    @property
    def cloned(self) -> bool:
        return self.cloned_at is not None and time.time() - self.cloned_at < CLONE_FORGOTTEN_AFTER_S


class Presences(dict[str, Presence]):
    """The presence of each device."""

    def see(self, device: str, message: Message) -> None:
        presence = self.setdefault(device, Presence())
        presence.last_seen = time.time()
        if isinstance(message, Hello):
            presence.runtime = message.runtime
        if not isinstance(message, Status) or not (run := message.vitals.run):
            return
        if run not in presence.runs:
            presence.runs.append(run)
            presence.returns = 0
        elif run != presence.runs[-1]:
            presence.returns += 1
            if presence.returns >= RETURNS_OF_A_CLONE:
                if not presence.cloned:
                    log.warning("two live devices are using the identity of %s", device)
                presence.cloned_at = time.time()
