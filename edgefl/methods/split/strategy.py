"""A split job's arithmetic. Only the ends are common to the fleet, and travel as updates."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from edgefl.codecs import make_exchange
from edgefl.codecs.base import Trainables
from edgefl.codecs.none import NoneCodec
from edgefl.job import Job
from edgefl.methods.split.model.cut import Placement
from edgefl.methods.split.settings import SplitSettings
from edgefl.rounds.strategy import DeviceHalf, Held, OptimizingGateway, Strategy
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Shapes, Weights

# The gateway's layers learn from the ends as trained, so the ends must arrive nearly whole.
# That costs little beside the activations.
CENTROIDS = 16

_OWN = "own/"


class SplitDevice(DeviceHalf):
    """A device that holds a model's ends."""

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        """The gateway has dropped its part of that turn, so the device's part goes too."""
        return {}


@dataclass(frozen=True)
class SplitGateway(OptimizingGateway):
    """The gateway's half. `own` names the tensors that only it holds."""

    own: Shapes = field(default_factory=dict)

    def step_all(
        self, mean: Weights, memory: Weights, plan: bytes
    ) -> tuple[bytes, Weights, Weights]:
        """The ends' step, the change of the gateway's own tensors, and the next memory."""
        ends = {name: change for name, change in mean.items() if name not in self.own}
        before = {key.removeprefix(_OWN): memory[key] for key in memory if key.startswith(_OWN)}
        payload, ends_memory = self.step(ends, memory, plan)
        exact = OptimizingGateway(NoneCodec(self.own), self.momentum, self.job)
        moved, after = exact.step({name: mean[name] for name in self.own}, before, plan)
        own_memory = {_OWN + key: tensor for key, tensor in after.items()}
        return payload, exact.codec.decode(moved), ends_memory | own_memory


class SplitStrategy(Strategy):
    """A strategy in which the gateway holds the whole model, and devices its ends."""

    gateway: SplitGateway

    def common(self, held: dict[str, Held]) -> dict[str, Held]:
        return {name: each for name, each in held.items() if name not in self.gateway.own}


def split_strategy(job: Job, package: ModelPackage) -> SplitStrategy:
    """For the gateway's package, or for a device's, which has only the ends."""
    split, given = SplitSettings.of(job), job.exchange
    ends = {each.name: each.shape for each in Placement(package, split.cut).parameters("device")}
    settings = replace(
        given,
        codec=given.codec if ends else "none",
        keep_up=given.keep_up or 1.0,
        keep_down=given.keep_down or 1.0,
        centroids=given.centroids or CENTROIDS,
        momentum=0.0 if split.schedule == "sequential" else given.momentum,
    )
    up, down, momentum = make_exchange(
        replace(job, exchange=settings), Trainables(ends, package.adapters)
    )
    own = {name: shape for name, shape in package.shapes.items() if name not in ends}
    gateway = SplitGateway(down, momentum, job, own)
    return SplitStrategy(
        package.shapes,
        lambda: package.initial_weights(job.seed),
        up,
        down,
        gateway,
        SplitDevice(up),
    )
