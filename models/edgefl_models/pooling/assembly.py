"""Writes a mixture's bundle one expert at a time, so that the whole is never in memory."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from edgefl_models.blueprint import BUNDLE_FILES, WEIGHTS_FILE
from edgefl_models.pooling.layout import BackboneKit, Expert
from edgefl_models.weights import Weights
from edgefl_models.weights_file import end_of, write_slice, write_weights

# Added to a router's logit, this leaves an expert no chance.
_SHUNNED = -1e9


def assemble_bundle(
    kit: BackboneKit, backbone: Weights, experts: Iterable[tuple[Expert, Weights]], folder: Path
) -> set[Expert]:
    """Fills an empty folder. Returns the experts that did not come; no token goes to them."""
    for source in kit.folder.iterdir():
        if source.name in BUNDLE_FILES:
            shutil.copyfile(source, folder / source.name)
    write_weights(folder / WEIGHTS_FILE, kit.blueprint.parameters, backbone)
    count = kit.blueprint.model.experts
    missing = {Expert(layer, n) for layer in range(len(kit.stacks)) for n in range(count)}
    with (folder / WEIGHTS_FILE).open("r+b") as file:
        file.truncate(end_of(kit.whole.blueprint.parameters[-1]))
        for expert, weights in experts:
            missing.discard(expert)
            for matrix, stack in kit.stacks[expert.layer].items():
                write_slice(file, stack, expert.number, weights[matrix])
    if missing:
        for graph in folder.glob("*.onnx"):
            _route_around(graph, kit, missing)
    return missing


def _route_around(path: Path, kit: BackboneKit, missing: Collection[Expert]) -> None:
    """The missing experts' weights are zeros, so a layer that has lost all adds nothing."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for layer, router in enumerate(kit.routers):
        lost = [Expert(layer, n) in missing for n in range(kit.blueprint.model.experts)]
        # Nodes are in order, so the first softmax that depends on the router is its own.
        reached = {each.name for each in graph.initializer if each.name.endswith(f".{router}")}
        for place, node in enumerate(graph.node):
            if reached.isdisjoint(node.input):
                continue
            reached.update(node.output)
            if node.op_type == "Softmax":
                bias, logits = f"{router}:lost", f"{router}:logits"
                values = np.where(lost, _SHUNNED, 0).astype(np.float32)
                graph.initializer.append(onnx.numpy_helper.from_array(values, bias))
                adding = onnx.helper.make_node("Add", [node.input[0], bias], [logits])
                node.input[0] = logits
                graph.node.insert(place, adding)
                break
    path.write_bytes(model.SerializeToString())
