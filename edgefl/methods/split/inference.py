"""Both ends of a prediction's way through the gateway. Importing this needs no torch."""

import threading
from collections.abc import Callable

import numpy as np

from edgefl.methods.split.crossing import Crossing, read_output, write_output
from edgefl.methods.split.gateway_client import Call, Forgotten, ask
from edgefl.methods.split.model.relay import LocalStage, Outputs
from edgefl.methods.split.records import Infer, Response
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Version
from edgefl.wire.tensors import NotFinite
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch
from edgefl_models.graphs import Engine

MAX_GENERATIONS = 64


class CalledStage:
    """A Stage for one example at a time. A decoder's tail answers only for the last position."""

    def __init__(self, crossing: Crossing, call: Call, version: Version) -> None:
        self._crossing, self._call, self._version = crossing, call, version

    def __call__(self, inputs: Batch, earlier: int) -> Outputs:
        (hidden,) = inputs["hidden"]
        positions = tuple(inputs["positions"].tolist()) if "positions" in inputs else ()
        # Which tokens are hidden is the tail's business.
        positions = positions if self._crossing.placement.remote == "tail" else ()
        try:
            written = self._crossing.write(hidden)
            question = Infer(1, self._version, len(hidden), written, earlier, positions)
            try:
                response = ask(self._call, question)
            except Forgotten:
                response = ask(self._call, question)
            return [read_output(output) for output in response.outputs]
        except (Dropped, NotFinite) as error:
            raise EdgeflError(f"This row cannot cross to the gateway and back: {error}.") from error


class Inference:
    """The gateway's side of predictions. `engine_for` gives a release's part, if it is kept."""

    def __init__(self, crossing: Crossing, engine_for: Callable[[Version], Engine | None]) -> None:
        self._crossing, self._engine_for = crossing, engine_for
        self._lock = threading.Lock()
        # A decoder's cache for each caller, with the release and the positions that it holds.
        self._generations: dict[str, tuple[LocalStage, Version, int]] = {}

    def serve(self, caller: str, question: Infer) -> Response:
        """Raises Dropped or NotFinite."""
        crossing, placement = self._crossing, self._crossing.placement
        mask, reached = crossing.mask([question.length]), question.earlier + question.length
        beyond = max(len(question.positions) - 1, *question.positions, 0) >= question.length
        if beyond or reached > crossing.max_tokens:
            raise Dropped("oversized", "it names a position beyond its tokens or the job's")
        hidden = crossing.read(question.hidden, question.length)[None]
        if (stage := self._stage(caller, question)) is None:
            gone = "what was generated so far" if question.earlier else "this release"
            return Response(refusal=f"it no longer has {gone}", passing=True)
        positions = np.array(question.positions, np.int64)
        outputs = stage({"hidden": hidden, "mask": mask, "positions": positions}, question.earlier)
        if placement.causal:
            self._keep(caller, (stage, question.version, reached))
        if placement.remote == "body":
            return Response(outputs=(write_output(outputs[0], crossing.bits),))
        outputs = [outputs[0][:, -1:]] if placement.causal else outputs
        return Response(outputs=tuple(write_output(output, 32) for output in outputs))

    def forget(self, caller: str) -> None:
        with self._lock:
            self._generations.pop(caller, None)

    def _stage(self, caller: str, question: Infer) -> LocalStage | None:
        with self._lock:
            kept = self._generations.pop(caller, None)
        if question.earlier:
            return kept[0] if kept and kept[1:] == (question.version, question.earlier) else None
        engine, placement = self._engine_for(question.version), self._crossing.placement
        return LocalStage(engine, placement, placement.remote) if engine else None

    def _keep(self, caller: str, generation: tuple[LocalStage, Version, int]) -> None:
        with self._lock:
            self._generations[caller] = generation
            if len(self._generations) > MAX_GENERATIONS:
                del self._generations[next(iter(self._generations))]
