"""Split training (FedBERT, VFLAIR-LLM): devices hold a model's ends, and the gateway the rest.

The gateway's weights are the whole model's. Only the ends are common to the fleet, and they
travel as in a federated job.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from edgefl.codecs import make_exchange
from edgefl.codecs.none import NoneCodec
from edgefl.job import Job
from edgefl.methods.federated.device import FederatedDevice
from edgefl.methods.federated.gateway import FederatedGateway
from edgefl.methods.split.model.cut import Placement
from edgefl.rounds.strategy import Held, Learnable, Strategy
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Shapes, Weights

# The gateway's layers learn from the ends as trained, so the ends must arrive nearly whole.
# That costs little beside the activations.
CENTROIDS = 16

_OWN = "own/"


class SplitDevice(FederatedDevice):
    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        """The gateway has dropped its part of that turn, so the device's part goes too."""
        return {}


@dataclass(frozen=True)
class SplitGateway(FederatedGateway):
    """`own` names the tensors that only the gateway holds."""

    own: Shapes

    def step_all(
        self, mean: Weights, memory: Weights, plan: bytes
    ) -> tuple[bytes, Weights, Weights]:
        """The ends' step, the change of the gateway's own tensors, and the next memory."""
        ends = {name: change for name, change in mean.items() if name not in self.own}
        before = {key.removeprefix(_OWN): memory[key] for key in memory if key.startswith(_OWN)}
        payload, ends_memory = self.step(ends, memory, plan)
        exact = FederatedGateway(NoneCodec(self.own), self.momentum)
        moved, after = exact.step({name: mean[name] for name in self.own}, before, plan)
        own_memory = {_OWN + key: tensor for key, tensor in after.items()}
        return payload, exact.codec.decode(moved), ends_memory | own_memory


class Split(Strategy):
    gateway: SplitGateway

    def common(self, held: dict[str, Held]) -> dict[str, Held]:
        return {name: each for name, each in held.items() if name not in self.gateway.own}


def split(job: Job, model: Learnable) -> Strategy:
    """For the gateway's package, or for a device's, which has only the ends."""
    assert isinstance(model, ModelPackage)
    placement, settings = Placement(model, job.split.cut), job.exchange
    ends = {each.name: each.shape for each in placement.parameters("device")}
    settings = replace(
        settings,
        codec=settings.codec if ends else "none",
        keep_up=settings.keep_up or 1.0,
        keep_down=settings.keep_down or 1.0,
        centroids=settings.centroids or CENTROIDS,
        momentum=0.0 if job.split.schedule == "sequential" else settings.momentum,
    )
    exchange = make_exchange(settings, ends, adapters=model.adapters, seed=job.seed)
    own = {name: shape for name, shape in model.shapes.items() if name not in ends}
    return Split(
        model.shapes,
        lambda: model.initial_weights(job.seed),
        exchange.up,
        exchange.down,
        SplitGateway(exchange.down, exchange.momentum, own),
        SplitDevice(exchange.up),
    )
