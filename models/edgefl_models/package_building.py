"""Resolves what a job leaves open, and writes its package."""

import logging
from pathlib import Path

from msgspec.structs import replace
from safetensors.numpy import save_file

from edgefl_models.architectures import architecture, code_file
from edgefl_models.architectures.base import Runtime
from edgefl_models.data import guess_data
from edgefl_models.errors import EdgeflError
from edgefl_models.export.checking import write_checked_graphs
from edgefl_models.export.tracing import write_graphs
from edgefl_models.inheritance import inherit_inputs, inherit_weights
from edgefl_models.package import ModelPackage
from edgefl_models.parameters import recipe_of
from edgefl_models.plugins import Tables
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings
from edgefl_models.spec import INITIAL_FILE, SPEC_FILE, ModelSpec, Parameter
from edgefl_models.tasks import TASKS
from edgefl_models.tasks.heads.base import Network, load_network
from edgefl_models.weights_file import lay_out

log = logging.getLogger(__name__)


def build_package(
    folder: Path,
    data: DataSettings,
    model: ModelSettings,
    train: TrainSettings,
    *,
    sample: Path | None,
    seed: int,
    start_from: Path | None = None,
    tables: Tables | None = None,
) -> ModelPackage:
    """Fills an empty folder. The same arguments give the same package."""
    builder = architecture(model.name)
    if train.only and not model.pretrained:
        log.warning("Warning: train.only is for pretrained models. This one trains every weight.")
    earlier = None if start_from is None else ModelPackage(start_from)
    data = _resolve_data(data, sample)
    spec = ModelSpec(data=data, model=model, train=train, input_kind="text", tables=tables or {})
    kind = TASKS[spec.task]
    task = kind(kind(spec, folder).resolve_columns(sample), folder)
    table = None if sample is None else task.read(sample)
    spec = builder.prepare(
        folder,
        task.resolve_values(table),
        task.role,
        lambda: [] if table is None else task.texts(table),
    )
    if earlier is not None:
        spec = inherit_inputs(earlier, folder, spec)

    runtime = Runtime(exporting=True, code=code_file(model.name))
    network = load_network(folder, spec, runtime)
    spec = replace(spec, parameters=_parameters(network, train.bits))
    (folder / SPEC_FILE).write_bytes(spec.encode())
    package = ModelPackage(folder)
    package.modality.load()
    if runtime.code is not None:
        seeded = Runtime(code=runtime.code, building_seed=seed % 2**63)
        _keep_built_values(folder, load_network(folder, spec, seeded))
    if earlier is not None:
        inherit_weights(earlier, package)
    if runtime.code is None:
        write_graphs(folder, network, spec)
    else:
        write_checked_graphs(package, network)
    return package


def _keep_built_values(folder: Path, network: Network) -> None:
    built = {
        name: tensor.detach().contiguous().numpy()
        for name, tensor in network.trainable().items()
        if recipe_of(tensor).as_built
    }
    if built:
        save_file(built, folder / INITIAL_FILE)


def _resolve_data(data: DataSettings, sample: Path | None) -> DataSettings:
    TASKS[data.task or "classify"]  # refuses an unknown one before the sample is read
    if sample is not None:
        data = guess_data(sample, data)
    data = replace(data, task=data.task or "classify")
    task = TASKS[str(data.task)]
    inputs = data.inputs or task.default_inputs
    target = task.default_target and (data.target or task.default_target)
    if target in inputs or len(set(inputs)) < len(inputs):
        raise EdgeflError("data.inputs and data.target name a column twice. Name each once.")
    return replace(
        data, inputs=inputs, target=target, max_tokens=data.max_tokens or task.default_max_tokens
    )


def _parameters(network: Network, bits: int) -> tuple[Parameter, ...]:
    return lay_out(
        Parameter(
            name=name,
            shape=tuple(tensor.shape),
            fill=recipe_of(tensor).fill,
            std=recipe_of(tensor).std,
            bits=bits if recipe_of(tensor).quantized else 32,
        )
        for name, tensor in network.trainable().items()
    )
