"""Runs a round's weights as a device will, on a thread of its own, to score and to probe them."""

import logging
import math
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgefl.rounds.gateway_state import Candidate
from edgefl.storage.exporting import write_part
from edgefl_gateway.store import GatewayStore
from edgefl_models.bundle import write_bundle
from edgefl_models.package import ModelPackage
from edgefl_models.serving import Predictor
from edgefl_models.weights import Weights

log = logging.getLogger(__name__)

MAX_SCORED_EXAMPLES = 1000


class Evaluated(NamedTuple):
    """A round's evaluation. `result` is an error if the gateway, and not the model, is at fault."""

    round: int
    for_release: bool
    result: Candidate | Exception


def evaluate(
    package: ModelPackage,
    weights: Weights,
    validation: Path | None,
    scratch: Path,
    device_part: ModelPackage | None = None,
) -> Candidate:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_bundle(package, weights, Path(folder))
        predictor = Predictor(folder, threads=1)
        probe = predictor.probe()
        if not all(map(math.isfinite, probe)):
            return Candidate(fault="its outputs are not numbers")
        if device_part:  # a device can check only what it holds
            write_part(device_part, weights, Path(folder, "device"))
            probe = Predictor(Path(folder, "device"), threads=1).probe()
        if validation is None:
            return Candidate(probe)
        return Candidate(probe, predictor.score_file(validation, most=MAX_SCORED_EXAMPLES))


class Evaluator:
    """The thread that scores and probes rounds' models."""

    def __init__(self, store: GatewayStore, post: Callable[[Evaluated], None]) -> None:
        name, scratch, package = store.assignment().validation, store.scratch, store.package()
        self._validation = store.job_folder() / name if name else None
        self._package, self._scratch, self._post = package, scratch, post
        self._device_part = store.method().parts(package).get("device")
        self._waiting: queue.SimpleQueue[tuple[int, Weights, bool] | None] = queue.SimpleQueue()
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, round_number: int, weights: Weights, *, for_release: bool) -> None:
        """A round that is only to be scored is left out if others are waiting."""
        if for_release or (self._validation and self._waiting.empty()):
            self._waiting.put((round_number, weights, for_release))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        for number, weights, for_release in iter(self._waiting.get, None):
            result: Candidate | Exception
            try:
                result = evaluate(
                    self._package, weights, self._validation, self._scratch, self._device_part
                )
            except Exception as error:  # the gateway's loop raises it
                result = error
            self._post(Evaluated(number, for_release, result))
