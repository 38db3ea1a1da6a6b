"""Exports a model of unknown code, after trying what its devices will do with it."""

import tempfile
from pathlib import Path

import numpy as np

from edgefl_models.architectures.custom import blaming
from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.export.tracing import write_graphs
from edgefl_models.graphs import dynamic_axes, made_up_input
from edgefl_models.package import ModelPackage
from edgefl_models.serving.sessions import Sessions
from edgefl_models.tasks.heads.base import Network, load_network
from edgefl_models.training.optimizer import load_weights
from edgefl_models.weights import Weights


def write_checked_graphs(package: ModelPackage, network: Network) -> None:
    _check_as_a_device(package, network)
    for symbolic in (False, True):
        try:
            write_graphs(package.folder, network, package.spec, symbolic=symbolic)
            _check_graphs(package, network)
            return
        except Exception as error:
            if symbolic:
                raise EdgeflError(
                    f"{network.runtime.code}: it cannot be exported to ONNX: {error!s:.300}. "
                    "Use operators that ONNX has, and no Python branch or loop on an input."
                ) from error


def _check_as_a_device(package: ModelPackage, network: Network) -> None:
    """A device builds the module for itself, is given only the trainable weights, and trains."""
    code, weights = network.runtime.code, package.initial_weights(0)
    assert code is not None
    rebuilt = load_network(package.folder, package.spec, network.runtime)
    with blaming(code):
        for each in (network, rebuilt):
            load_weights(each.eval(), package.spec, weights)
        for file, graph in network.graphs().items():
            inputs = {name: made_up_input(name, package.spec, network) for name in graph.inputs}
            if not np.allclose(network.run(file, inputs)[0], rebuilt.run(file, inputs)[0]):
                raise ValueError(
                    "built twice, it answers differently with the same weights. Seed what it "
                    "draws outside torch, and draw nothing in eval mode"
                )
        _check_stateless(package, rebuilt, weights)
        rebuilt.train().loss(rebuilt.largest_row()).backward()


def _check_stateless(package: ModelPackage, network: Network, first: Weights) -> None:
    """An answer may depend only on its own row and on the weights, as nothing else is served."""
    random = np.random.default_rng(0)  # a weight that starts at zero could hide a layer
    noisy = {
        n: w + np.float32(0.05) * random.standard_normal(w.shape, "f") for n, w in first.items()
    }
    load_weights(network, package.spec, noisy)
    for file, graph in network.graphs().items():
        inputs = {name: made_up_input(name, package.spec, network) for name in graph.inputs}
        together = network.eval().run(file, inputs)[0]
        twice = network.run(file, {name: array[[0, 0]] for name, array in inputs.items()})[0]
        if not np.allclose(together[0], twice[0], rtol=1e-3, atol=1e-4, equal_nan=True):
            raise ValueError(
                "its answer for a row depends on the batch's other rows, and rows are served one "
                "by one. Use torch's BatchNorm with track_running_stats, GroupNorm or LayerNorm"
            )
        network.train().run(file, inputs)
        load_weights(network, package.spec, noisy)  # among which are BatchNorm's statistics
        if not np.array_equal(together, network.eval().run(file, inputs)[0], equal_nan=True):
            raise ValueError(
                "training changes more than its parameters, and only the running statistics of "
                "torch's BatchNorm are shared. Use that, GroupNorm or LayerNorm"
            )


def _check_graphs(package: ModelPackage, network: Network) -> None:
    """Tracing fixes whatever Python decided, so this uses another shape than it did."""
    weights = package.initial_weights(0)
    load_weights(network, package.spec, weights)
    network.eval()
    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(package, weights, Path(bundle))
        sessions = Sessions(Path(bundle), threads=1)
    for file, graph in network.graphs().items():
        inputs = {name: made_up_input(name, package.spec, network)[1:] for name in graph.inputs}
        inputs |= {name: array[:, 1:] for name, array in inputs.items() if 1 in dynamic_axes(name)}
        ours, served = network.run(file, inputs)[0], sessions.run(file, inputs)[0]
        if ours.shape != served.shape or not np.allclose(ours, served, rtol=1e-2, atol=1e-3):
            raise ValueError("its graph and its code disagree on an input of another size")
