"""FedAvgM (Hsu et al., 2019), with Nesterov's momentum. At a momentum of 0 it is FedAvg."""

from edgefl.aggregation.server_optimizer import Floats, ServerOptimizer


class Nesterov(ServerOptimizer):
    """The default server optimizer."""

    def step(self, change: Floats, state: dict[str, Floats]) -> Floats:
        before = state.get("velocity")
        state["velocity"] = change if before is None else before * self.momentum + change
        return state["velocity"] * self.momentum + change
