"""Tracing fixes whatever Python decided, so a model of unknown code is checked on another shape."""

import tempfile
from pathlib import Path

import numpy as np

from edgefl_models.bundle import write_bundle
from edgefl_models.graphs import made_up_input
from edgefl_models.heads.base import Network
from edgefl_models.kit import Kit
from edgefl_models.sessions import Sessions
from edgefl_models.training.optimizer import load_weights


def check_graphs(kit: Kit, network: Network) -> None:
    weights = kit.initial_weights(0)
    load_weights(network, kit.blueprint, weights)
    network.eval()
    with tempfile.TemporaryDirectory() as bundle:
        write_bundle(kit, weights, Path(bundle))
        sessions = Sessions(Path(bundle), threads=1)
    for file, graph in network.graphs().items():
        inputs = {name: made_up_input(name, kit.blueprint, network)[1:] for name in graph.inputs}
        if kit.blueprint.input_kind == "text":
            inputs = {name: array[:, 1:] for name, array in inputs.items()}
        ours, served = network.run(file, inputs)[0], sessions.run(file, inputs)[0]
        if ours.shape != served.shape or not np.allclose(ours, served, rtol=1e-2, atol=1e-3):
            raise ValueError("its graph and its code disagree on an input of another size")
