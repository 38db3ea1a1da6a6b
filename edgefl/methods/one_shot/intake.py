"""How a one-shot job's uploads enter the gateway's state, whether by message or by file.

An upload is committed as it arrives, as its device may never connect again. It waits in the
gateway's memory until a round puts it into the mixture.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from edgefl.aggregation.running_sum import check_values
from edgefl.codecs import PayloadError
from edgefl.codecs.payload import value_count
from edgefl.methods.one_shot.expert_set import as_tensors
from edgefl.rounds.gateway_state import LAST_REMOVAL, GatewayState, JobProgress, KeptUpload
from edgefl.rounds.open_round import Counted
from edgefl.rounds.strategy import Strategy
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.messages import Update

MAX_EXPERTS = 256
MAX_REVISIONS = 100  # each has the whole fleet download an expert
MAX_VALUES = 400_000_000  # every party unpacks all experts at once, as float32
# The mixture travels as one message, with room for its gate.
MAX_UPLOAD_BYTES = MAX_MESSAGE_BYTES * 9 // 10


def is_news(progress: JobProgress, device: str, update: Update) -> bool:
    """Whether it is the device's first upload, or corrects the one that is counted."""
    return device not in progress.uploads or update.revision > progress.uploads[device].revision


def with_upload(
    state: GatewayState, strategy: Strategy, device: str, key: bytes, update: Update
) -> GatewayState:
    """Raises PayloadError if it is unusable. `key` is the device's signing key."""
    progress, weights, memory = state
    held = sum(tensor.nbytes for tensor in (*weights.values(), *memory.values()))
    room = min(MAX_EXPERTS, MAX_VALUES // value_count(strategy.shapes))
    others, before = progress.uploads.keys() - {device}, progress.uploads.get(device)
    if update.revision > MAX_REVISIONS:
        raise PayloadError(f"its device has trained anew over {MAX_REVISIONS} times in this job")
    if len(others) >= room or held + len(update.payload) > MAX_UPLOAD_BYTES:
        raise PayloadError(f"the mixture is full, with {len(progress.uploads)} experts")
    if not math.isfinite(update.loss or 0):
        raise PayloadError("its loss is not finite")
    check_values(change := strategy.up.decode(update.payload))
    # A device whose privacy budget is spent sends no change, which would be an untrained expert.
    untrained = not any(tensor.any() for tensor in change.values())
    if untrained and before:
        raise PayloadError("it is untrained, so the earlier upload stays")
    kept = KeptUpload(key, update.loss, left_out=untrained, revision=update.revision)
    if before:
        kept = replace(kept, mixed=before.mixed, added_in=before.added_in, corrected=before.mixed)
    progress = replace(
        progress,
        counted=progress.counted | {device: Counted(update.id, update.base.round)},
        uploads=progress.uploads | {device: kept},
    )
    return GatewayState(
        progress, weights, memory | as_tensors({} if untrained else {device: update.payload})
    )


def without_revoked(state: GatewayState, enrolled: Mapping[str, bytes]) -> GatewayState:
    """A name that has passed to other keys counts as revoked. The expert set changes in a round."""
    progress, weights, memory = state
    experts = {n: each for n, each in progress.uploads.items() if enrolled.get(n) == each.key}
    counted = {name: progress.counted[name] for name in experts}
    waiting = {name: upload for name, upload in memory.items() if name in experts}
    notes = progress.notes
    if progress.holds_revoked_upload(progress.version, enrolled):
        # Another's upload may commit this state before that round.
        notes = notes | {LAST_REMOVAL: progress.version.round + 1}
    progress = replace(progress, counted=counted, uploads=experts, notes=notes)
    return GatewayState(progress, weights, waiting)
