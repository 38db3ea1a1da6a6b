"""Where a model is cut, and which side holds each tensor. Importing this needs no torch."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from edgefl_models.architectures import code_file
from edgefl_models.architectures.pretrained.layout import read_layout
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.spec import LAYOUT_FILE, ModelSpec, Parameter
from edgefl_models.tasks import TASKS
from edgefl_models.weights_file import lay_out

Shape = Literal["head-body-tail", "head-tail"]
Tune = Literal["all", "device"]
Part = Literal["head", "body", "tail"]
Side = Literal["device", "gateway"]

SIDES: tuple[Side, ...] = ("device", "gateway")

READOUT = "head."  # the task's new output layer, at the very end of the tail

_LAYER = re.compile(r"backbone\.\w+\.(?:layers|blocks)\.(\d+)\.")
_TOKENS = re.compile(r"backbone\.(tokens\.|embedding$)")
_BEFORE_THE_LAYERS = re.compile(r"backbone\.(numbers\.|segments$|\w+\.(positions|segments)\.)")
_STACK_NORM = re.compile(r"backbone\.(encoder|decoder)\.norm\.")
_IN_EVERY_LAYER = re.compile(r"backbone\.\w+\.distances\.")


class Cut(Struct, frozen=True):
    """Where a job cuts its model. `tail_layers` are a device's, so they need a body."""

    shape: Shape = "head-body-tail"
    head_layers: int = 1
    tail_layers: int = 0
    tune: Tune = "all"


class SideRecord(Struct, frozen=True):
    """The content of SIDE_FILE: which side of which cut a package holds."""

    format: Literal[1]
    side: Side
    cut: Cut


def graph_file(part: Part) -> str:
    return f"{part}.onnx"


class Placement:
    """Which side of a cut holds each layer and tensor. A tied tensor may lie on both."""

    def __init__(self, package: ModelPackage, cut: Cut) -> None:
        self.package, self.cut = package, cut
        spec, role = package.spec, TASKS[package.spec.task].role
        if code_file(spec.model.name) or role == "encoder-decoder":
            raise EdgeflError(
                'method "split" cuts one stack of layers: a built-in or pretrained encoder or '
                f'decoder. "{spec.model.name}" for {spec.task} is none.'
            )
        if spec.model.pretrained and not package.modality.reads_tokens:
            raise EdgeflError(
                'method "split" cuts no pretrained encoder of pictures or sound. '
                'Use method "federated", or a built-in model.'
            )
        self.causal = role == "decoder"
        self.depth, self.width = spec.model.layers, spec.model.width
        self._norm_first, self._tied = False, role != "encoder"
        if (package.folder / LAYOUT_FILE).exists():
            layout = read_layout(package.folder)
            self.depth, self.width = layout.encoder_layers or layout.decoder_layers, layout.width
            self._norm_first, self._tied = layout.norm_after, self._tied and layout.tied_output
        self.remote: Part = "body" if cut.shape == "head-body-tail" else "tail"
        self.layers = self._divide_layers()

    def parts(self, side: Side) -> list[Part]:
        return [part for part in self.layers if (part == self.remote) == (side == "gateway")]

    def holds(self, side: Side, tensor: str) -> bool:
        return not self._parts_with(tensor).isdisjoint(self.parts(side))

    def learns(self, side: Side, tensor: str) -> bool:
        """A new readout has nothing to keep, so it learns wherever it lies."""
        tuned = side == "device" or self.cut.tune == "all" or tensor.startswith(READOUT)
        return tuned and self.holds(side, tensor)

    def parameters(self, side: Side) -> tuple[Parameter, ...]:
        return lay_out(p for p in self.package.spec.parameters if self.holds(side, p.name))

    def spec(self, side: Side) -> ModelSpec:
        model = replace(self.package.spec.model, width=self.width)
        return replace(self.package.spec, model=model, parameters=self.parameters(side))

    def _divide_layers(self) -> dict[Part, range]:
        first, last = self.cut.head_layers, self.depth - self.cut.tail_layers
        if self.remote == "tail" and first <= self.depth:
            return {"head": range(first), "tail": range(first, self.depth)}
        if self.remote == "body" and first < last:
            return {
                "head": range(first),
                "body": range(first, last),
                "tail": range(last, self.depth),
            }
        raise EdgeflError(
            f"split.head_layers is {first} and split.tail_layers is {self.cut.tail_layers}, but "
            f"the model has only {self.depth} layer(s). Leave the gateway at least one."
        )

    def _parts_with(self, tensor: str) -> set[Part]:
        if layer := _LAYER.match(tensor):
            return {part for part, layers in self.layers.items() if int(layer[1]) in layers}
        if _TOKENS.match(tensor):
            return {"head", "tail"} if self._tied else {"head"}
        if _BEFORE_THE_LAYERS.match(tensor) or (self._norm_first and _STACK_NORM.match(tensor)):
            return {"head"}
        return set(self.layers) if _IN_EVERY_LAYER.match(tensor) else {"tail"}
