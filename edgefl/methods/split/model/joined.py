"""Both sides of a split model in one process, with no network between them."""

from edgefl.methods.split.model.cut import Cut, Placement
from edgefl.methods.split.model.relay import LocalStage, Relay
from edgefl.methods.split.model.remote_part import RemotePart
from edgefl.methods.split.model.trainer import SplitTrainer, SplitUpdate
from edgefl_models.architectures.base import Runtime
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage
from edgefl_models.scores import Score
from edgefl_models.training.optimizer import load_weights
from edgefl_models.training.trainer import Trained
from edgefl_models.weights import Weights


class InProcessSplit:
    """A split model with both its sides in this process.

    Takes and gives the whole model's weights. Wrap `trainer.remote` to see what crosses.
    """

    def __init__(self, package: ModelPackage, cut: Cut, *, threads: int = 1) -> None:
        self.package, self.placement = package, Placement(package, cut)
        self.trainer = SplitTrainer(package, cut, threads=threads)
        self.device, own = self.trainer.parts, self.trainer.runtime
        runtime = Runtime(threads=threads, device=own.device, choices=own.choices)
        self.gateway = RemotePart(self.placement, runtime)
        self.trainer.remote = self.gateway

    def load(self, weights: Weights) -> None:
        """Readies both sides for passes without dropout."""
        for parts in (self.device, self.gateway.parts):
            load_weights(parts.eval(), parts.spec, weights)

    def train(
        self,
        weights: Weights,
        examples: Examples,
        *,
        seed: int,
        progress: float,
        steps: int | None = None,
    ) -> Trained:
        """One device's round. A tensor on both sides gets both changes."""
        self.gateway.begin(weights, seed=seed, progress=progress)
        ends, loss = self.trainer.train(
            weights,
            examples,
            seed=seed,
            progress=progress,
            steps=steps,
            local_update=SplitUpdate(self.trainer),
        )
        remote = self.gateway.weights()
        tied = {name: ends[name] + (remote[name] - weights[name]) for name in ends.keys() & remote}
        return Trained({**weights, **remote, **ends, **tied}, loss)

    def evaluate(self, weights: Weights, examples: Examples, *, limit: int | None = None) -> Score:
        """Under the device's guard."""
        self.load(weights)
        return self.package.task.evaluate(self.relay(), examples, limit)

    def relay(self) -> Relay:
        stages = {
            part: LocalStage(parts, self.placement, part)
            for parts in (self.device, self.gateway.parts)
            for part in parts.held
        }
        return Relay(self.placement, stages)
