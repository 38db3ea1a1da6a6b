"""One side's parts of a model, as functions of packed tokens and as graphs.

Shapes: B rows, L positions, T real tokens in the batch, W width.
"""

from functools import partial

import torch
from torch import Tensor

from edgefl.methods.split.model.cut import Part, Placement, Side, graph_file
from edgefl.methods.split.model.guard import Guard
from edgefl_models.architectures.base import LayerRange, Packing, Runtime
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.heads.base import Graph, Network, Tensors, build_network
from edgefl_models.tasks.heads.pooled import scaled


class Parts(Network):
    """The network of one side. Its tensors keep the names that they have in the whole model."""

    def __init__(self, placement: Placement, side: Side, runtime: Runtime) -> None:
        self.placement, self.held = placement, placement.parts(side)
        runtime.absent_layers = frozenset(
            depth
            for part, own in placement.layers.items()
            if part not in self.held
            for depth in own
        )
        network = build_network(placement.package.folder, placement.package.spec, runtime)
        for name, tensor in network.state_dict(keep_vars=True).items():
            owner, _, attribute = name.rpartition(".")
            if not placement.holds(side, name):
                setattr(network.get_submodule(owner), attribute, None)
            elif not placement.learns(side, name):
                tensor.requires_grad_(False)
        super().__init__(network.backbone, placement.spec(side), runtime)
        self.network = network.to(runtime.device)
        self.guard = Guard()

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        """Those that the job keeps frozen too: they get no gradient, so no step moves them."""
        return dict(self.network.named_parameters())

    def embed(self, ids: Tensor) -> Tensor:
        """(T,) -> (T, W)."""
        return self.backbone.embed(ids)

    def mask_of(self, batch: Tensors) -> Tensor:
        """(B, L): where the tokens lie. Numbers, and a decoder's new tokens, have no padding."""
        if "mask" in batch:
            return batch["mask"]
        given = batch.get("hidden", batch.get("ids"))
        if given is not None:
            return torch.ones(given.shape[:2], dtype=torch.bool, device=given.device)
        tokens = self.backbone.get_submodule("numbers").tokens
        assert isinstance(tokens, int)
        return batch["values"].new_ones(len(batch["values"]), tokens, dtype=torch.bool)

    def head(self, batch: Tensors, embeddings: Tensor | None = None) -> Tensor:
        """(T, W), undefended. `embeddings`, (T, W), take the place of the batch's ids."""
        packing = _packing(self.mask_of(batch))
        given = self._input(batch) if embeddings is None else packing.unpack(embeddings)
        return packing.pack(self._run("head", given, batch)[0])

    def sent(self, batch: Tensors) -> Tensor:
        """(T, W): the head's output under the guard, which is what the gateway gets."""
        read = {**batch, "ids": self.guard.tokens(batch["ids"])} if "ids" in batch else batch
        return self.guard.send(self.head(read), self._real_ids(batch))

    def body(self, x: Tensor, mask: Tensor) -> Tensor:
        """(T, W) -> (T, W)."""
        packing = _packing(mask)
        return packing.pack(self._run("body", packing.unpack(x), {"mask": mask})[0])

    def tail(self, x: Tensor, batch: Tensors) -> Tensors:
        """(T, W) -> the batch with its last "hidden" states, for `network` to finish."""
        mask = self.mask_of(batch)
        hidden, _ = self._run("tail", _packing(mask).unpack(x), {"mask": mask})
        return {**batch, "mask": mask, "hidden": hidden}

    def tail_loss(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.network.loss(self.tail(x, batch))

    def loss(self, batch: Tensors) -> Tensor:
        """With the other side left out. It shows how much memory a device's step needs."""
        x = self.head(batch)
        x = x if x.requires_grad else x.requires_grad_()
        return self.tail_loss(x, batch) if "tail" in self.held else x.sum()

    def largest_row(self) -> Tensors:
        return self.network.largest_row()

    def graphs(self) -> dict[str, Graph]:
        """Each passes "hidden", (B, L, W), to the next. A decoder's have their own caches."""
        whole, graphs = self.network.graphs()[GRAPH_FILE], {}
        for part in self.held:
            inputs = [name for name in whole.inputs if not name.startswith("past_")]
            if part == "head":
                inputs = [name for name in inputs if name != "positions"]
            else:
                wanted = ("mask", "positions") if part == "tail" else ("mask",)
                inputs = ["hidden", *(name for name in inputs if name in wanted)]
            outputs = ["logits"] if self.placement.causal else [*whole.outputs]
            outputs = outputs if part == "tail" else ["passed"]
            if self.placement.causal:
                places = range(2 * len(self.placement.layers[part]))
                # With no layer, the length of one empty tensor still gives the positions.
                inputs += [f"past_{place}" for place in places or [0]]
                outputs += [f"present_{place}" for place in places]
            graphs[graph_file(part)] = Graph(partial(self._outputs, part, whole), inputs, outputs)
        return graphs

    def _outputs(self, part: Part, whole: Graph, batch: Tensors) -> list[Tensor]:
        x = self._input(batch) if part == "head" else batch["hidden"]
        packing = None if self.runtime.exporting else _packing(self.mask_of(batch))
        if packing and part == "head" and "ids" in batch:
            x = self.guard.tokens(x)
        if packing and part == "tail" and self.placement.remote == "body":
            x = packing.unpack(self.guard.receive(packing.pack(x)))
        x, present = self._run(part, x, batch)
        if packing and part == "head":
            x = packing.unpack(self.guard.send(packing.pack(x), self._real_ids(batch)))
        if part != "tail":
            return [x, *present]
        if self.placement.causal:
            return [self.backbone.logits(x), *present]
        return whole.function({**batch, "hidden": x})

    def _input(self, batch: Tensors) -> Tensor:
        scaling = self.spec.input_scaling
        return scaled(batch["values"], scaling) if scaling else batch["ids"]

    def _real_ids(self, batch: Tensors) -> Tensor | None:
        return batch["ids"][self.mask_of(batch)] if "ids" in batch else None

    def _run(self, part: Part, x: Tensor, batch: Tensors) -> tuple[Tensor, list[Tensor]]:
        layers = self.placement.layers[part]
        own = LayerRange(slice(layers.start, layers.stop), part == "head", part == "tail")
        past = [
            batch[name]
            for place in range(2 * self.placement.depth)
            if (name := f"past_{place}") in batch
        ]
        mask = None if past else batch.get("mask")
        return self.backbone.run_layers(own, x, mask, batch.get("segments"), past)


def _packing(mask: Tensor) -> Packing:
    return Packing(len(mask), mask.shape[1], mask)
