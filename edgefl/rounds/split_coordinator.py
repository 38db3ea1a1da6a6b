"""The gateway's rules for a split model: calls the turns, and moves its own layers too."""

from typing import Any

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.methods.split import Split
from edgefl.rounds.coordinator import Actions, Coordinator
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.rounds.split_round import ParallelRound, Places, SequentialRound
from edgefl_models.weights import Weights, add


class SplitCoordinator(Coordinator):
    """Its other arguments are a Coordinator's."""

    _method: Split

    def __init__(self, job: Job, *arguments: Any, places: Places, paused: bool = False) -> None:
        job = replace(job, round=replace(job.round, staleness=0))
        super().__init__(job, *arguments, paused=paused)
        self._places = places

    def on_tick(self, now: float) -> Actions:
        self._find_the_lost(now, self._job.split.patience_s)
        return super().on_tick(now)

    def _new_round(self, opening: Opening) -> OpenRound:
        kind = SequentialRound if self._job.split.schedule == "sequential" else ParallelRound
        return kind(opening, self.state.weights, self._places)

    def _stepped(self, closing: OpenRound) -> tuple[bytes, Weights, Weights]:
        assert isinstance(closing, ParallelRound)
        closing.end_turns()
        method, weights, memory = self._method, self.state.weights, dict(self.state.memory)
        payload, moved, memory = method.gateway.step_all(closing.mean(), memory, closing.call.plan)
        ends = method.apply(method.common(weights), payload)
        return payload, weights | ends | add(moved, weights), memory
