"""A Flower client's work: the very steps, on the very rows, of the edgefl device of its name."""

import threading
from pathlib import Path

from edgefl.bench.flower.apps.orders import Client, Orders
from edgefl.bench.flower.no_training import StandIn
from edgefl.seeds import derive_seed
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights


class LocalSteps:
    """The clients of one process share it, and take turns, as a simulation's devices do."""

    def __init__(self, orders: Orders, clients: list[Client]) -> None:
        self.package = ModelPackage(Path(orders.package))
        self._job, self._turn = orders.job, threading.Lock()
        self._stand_in = None if orders.trains else StandIn()
        if orders.trains:
            from edgefl_models.examples import load_examples
            from edgefl_models.training.trainer import Trainer

            self._trainer = Trainer(self.package)
            self._examples = {c.name: load_examples(self.package, Path(c.data)) for c in clients}

    def train(self, name: str, round_number: int, weights: Weights) -> Weights:
        job, seed = self._job, derive_seed(self._job.seed, name, round_number)
        with self._turn:
            if self._stand_in:
                return self._stand_in.train(weights, seed)
            from edgefl.training.local import train_round

            examples, done = self._examples[name], round_number - 1
            return train_round(job, self._trainer, weights, examples, None, done=done, seed=seed)[0]
