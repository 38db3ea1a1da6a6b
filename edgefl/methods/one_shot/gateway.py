"""The gateway's half. It builds the gate from the uploads alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import zstandard

from edgefl.methods.one_shot.assembly import MixtureAssembly
from edgefl.methods.one_shot.expert_set import ExpertSetCodec, as_tensors, changes
from edgefl.rounds.strategy import Encoded
from edgefl_models.mixture_layout import GATE, GRAPH
from edgefl_models.weights import Weights


@dataclass(frozen=True)
class OneShotGateway:
    assembly: MixtureAssembly
    code: Path | None

    def step(
        self, mean: Weights, memory: Weights, plan: bytes, stopped: Callable[[], bool] = bool
    ) -> Encoded:
        """`mean` is the experts that the shelf is to hold, and `memory` the shelf as it is.

        It may take minutes. Once `stopped` is true it hurries, and its result is of no use.
        """
        shelf = mean | self._gate(mean, stopped) if mean else {}
        return Encoded(ExpertSetCodec().encode(changes(memory, shelf), plan), {})

    def _gate(self, experts: Weights, stopped: Callable[[], bool]) -> Weights:
        assembly, settings = self.assembly, self.assembly.settings
        if settings.gate == "average":
            return {}
        # Imported late: a device that only serves has neither torch nor onnx.
        from edgefl.methods.one_shot.model.graph import mixture_graph

        mixture, learned = assembly.mixture(experts), {}
        if settings.gate == "generator" and mixture.size > 1:
            from edgefl.methods.one_shot.model.generator_gate import train_gate

            steps, seed = settings.generator_steps, assembly.seed
            assert steps
            learned = train_gate(assembly.package, mixture, steps, seed, self.code, stopped)
            mixture = mixture._replace(gate=learned)
        graph = zstandard.compress(mixture_graph(assembly.package, mixture), 15)
        return {GATE + name: each for name, each in learned.items()} | as_tensors({GRAPH: graph})
