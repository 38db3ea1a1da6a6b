"""Writes a mixture's bundle one expert at a time, so that the whole is never in memory."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from edgefl.methods.pooled_experts.model.layout import BackbonePackage, Expert
from edgefl_models.spec import BUNDLE_FILES, WEIGHTS_FILE
from edgefl_models.weights import Weights
from edgefl_models.weights_file import end_of, write_slice, write_weights

# Added to a router's logit, this leaves an expert no chance.
_SHUNNED = -1e9


def assemble_bundle(
    package: BackbonePackage,
    backbone: Weights,
    experts: Iterable[tuple[Expert, Weights]],
    folder: Path,
) -> set[Expert]:
    """Fills an empty folder. Returns the experts that did not come; no token goes to them."""
    for source in package.folder.iterdir():
        if source.name in BUNDLE_FILES:
            shutil.copyfile(source, folder / source.name)
    write_weights(folder / WEIGHTS_FILE, package.spec.parameters, backbone)
    count = package.spec.model.experts
    missing = {Expert(layer, n) for layer in range(len(package.stacks)) for n in range(count)}
    with (folder / WEIGHTS_FILE).open("r+b") as file:
        file.truncate(end_of(package.whole.spec.parameters[-1]))
        for expert, weights in experts:
            missing.discard(expert)
            for matrix, stack in package.stacks[expert.layer].items():
                write_slice(file, stack, expert.number, weights[matrix])
    if missing:
        for graph in folder.glob("*.onnx"):
            _route_around(graph, package, missing)
    return missing


def _route_around(path: Path, package: BackbonePackage, missing: Collection[Expert]) -> None:
    """The missing experts' weights are zeros, so a layer that has lost all adds nothing."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for layer, router in enumerate(package.routers):
        lost = [Expert(layer, n) in missing for n in range(package.spec.model.experts)]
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
