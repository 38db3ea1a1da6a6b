"""Runs weights as a device will, to vouch for a release or to score a round."""

import logging
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.kit import Kit
from edgefl_models.scores import Score
from edgefl_models.serving import Predictor
from edgefl_models.weights import Weights

log = logging.getLogger(__name__)

MOST_SCORED_EXAMPLES = 1000


class Scored(NamedTuple):
    round: int
    score: Score


class Proving:
    def __init__(self, kit: Kit, scratch: Path) -> None:
        self._kit = kit
        self._scratch = scratch
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()

    @contextmanager
    def predictor(self, weights: Weights) -> Iterator[Predictor]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            write_bundle(self._kit, weights, Path(folder))
            yield Predictor(folder, threads=1)

    def probe(self, weights: Weights) -> tuple[float, ...]:
        with self.predictor(weights) as predictor:
            return predictor.probe()


class Scorer:
    """Scores on a thread of its own. A round that finds it behind goes unscored."""

    def __init__(self, proving: Proving, data: Path, post: Callable[[Scored], None]) -> None:
        self._proving, self._data, self._post = proving, data, post
        self._waiting: queue.Queue[tuple[int, Weights]] = queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, round_number: int, weights: Weights, *, always: bool) -> None:
        if always or self._waiting.empty():
            self._waiting.put((round_number, weights))

    def finish(self) -> None:
        self._waiting.join()

    def _work(self) -> None:
        while True:
            round_number, weights = self._waiting.get()
            try:
                with self._proving.predictor(weights) as predictor:
                    score = predictor.score_file(self._data, most=MOST_SCORED_EXAMPLES)
                self._post(Scored(round_number, score))
            except (EdgeflError, OSError) as error:
                log.warning("round %d has no score: %s", round_number, error)
            finally:
                self._waiting.task_done()
