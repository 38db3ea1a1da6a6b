"""The cheapest way to bring a device up to date."""

from typing import Protocol

import safetensors.numpy

from edgefl.rounds.gateway_state import GatewayState
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Signed
from edgefl.wire.messages import Snapshot, Step, Steps, Want, read_release
from edgefl_models.weights import Weights

STEPS_KEPT = 64
BATCH_BYTES = 256 * 1024


class History(Protocol):
    """The steps, released weights and open attempt that the gateway keeps."""

    def attempt(self) -> bytes:
        """What the last SaveAttempt held, if no round has been committed since."""

    def step_sizes(self) -> dict[int, int]:
        """The payload's size for each round whose step is kept."""

    def step(self, round_number: int) -> Step: ...
    def released_weights(self) -> Weights: ...


def steps_message(steps: list[Step], release: Signed | None, wanted: bool) -> Steps:
    """Carries the release along if a device that applies these steps passes its weights."""
    passed = range(steps[0].version.round - 1, steps[-1].version.round)
    on_the_way = release is not None and read_release(release).version.round in passed
    return Steps(tuple(steps), release if on_the_way else None, wanted)


def catch_up(
    want: Want, state: GatewayState, release: Signed | None, history: History, strategy: Strategy
) -> Steps | Snapshot:
    released = read_release(release).version if release else None
    goal = released if released and released.round == want.target else state.progress.version
    if want.have and want.have.round < goal.round:
        sizes = history.step_sizes()
        missed = range(want.have.round + 1, goal.round + 1)
        snapshot_bytes = sum(tensor.nbytes for tensor in strategy.common(state.weights).values())
        if (
            missed[0] in sizes
            and (len(missed) == 1 or sum(sizes[number] for number in missed) <= snapshot_bytes)
            and history.step(missed[0]).parent == want.have.sha256
        ):
            batch: list[Step] = []
            size = 0
            for number in missed:
                size += sizes[number]
                if batch and size > BATCH_BYTES:
                    break
                batch.append(history.step(number))
            # The last step alone is then the very message that was broadcast, and resumes it.
            return steps_message(batch, release, wanted=batch[-1].version != state.progress.version)
    weights = state.weights if goal == state.progress.version else history.released_weights()
    return Snapshot(goal, safetensors.numpy.save(strategy.common(weights)))
