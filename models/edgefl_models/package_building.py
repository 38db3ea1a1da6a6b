"""Resolves what a job leaves open, and writes its package."""

import logging
import re
from pathlib import Path

from msgspec.structs import replace
from safetensors.numpy import save_file

from edgefl_models.architectures import architecture, code_file
from edgefl_models.architectures.base import Runtime
from edgefl_models.data import Profile, profile_data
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
from edgefl_models.tasks.base import Task
from edgefl_models.tasks.heads.base import Network, load_network
from edgefl_models.tasks.text_fitting import fit_to_texts
from edgefl_models.weights_file import lay_out

log = logging.getLogger(__name__)

_TEXT_NAME = re.compile(
    "text|sentence|utterance|premise|hypothesis|question|query|prompt|message|review|title|body"
    "|comment|source|content|command",
    re.IGNORECASE,
)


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
    TASKS[data.task or "classify"]  # refuses an unknown one before the sample is read
    given = data
    profile = None if sample is None else _reported(profile_data(sample, data), data)
    data = _resolve_data(profile.data if profile else data)
    spec = ModelSpec(data=data, model=model, train=train, input_kind="text", tables=tables or {})
    kind = TASKS[spec.task]
    task = kind(_with_reading(kind(spec, folder).resolve_columns(sample), profile), folder)
    _refuse_ignored_keys(given, task)
    if sample is None and not given.max_tokens:
        _check_inputs_are_known(task.spec)
    table = None if sample is None else task.read(sample)
    spec = builder.prepare(
        folder,
        task.resolve_values(table),
        task.role,
        lambda: [] if table is None else task.texts(table),
    )
    if earlier is not None:
        spec = _with_reading(inherit_inputs(earlier, folder, spec), profile)
    spec = fit_to_texts(kind(spec, folder), table, limit_given=given.max_tokens is not None)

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


def _reported(profile: Profile, given: DataSettings) -> Profile:
    for line in () if given.inputs else profile.left_out():
        log.warning("%s", line)
    for line in profile.warnings:
        log.warning("Warning: %s", line)
    return profile


def _with_reading(spec: ModelSpec, profile: Profile | None) -> ModelSpec:
    """Adds what every reader of the job's files must know, and what one may use."""
    data, features, metadata = spec.data, dict(spec.features), dict(spec.input_metadata)
    if data.missing:
        features["missing-values"] = True
    if data.time and data.window:
        features["time-order"] = {"gather": False}
    if profile:
        features |= profile.features
        if profile.time and data.window:
            metadata["time"] = profile.time
    return replace(spec, features=features, input_metadata=metadata)


def _refuse_ignored_keys(given: DataSettings, task: Task) -> None:
    name = task.spec.task
    if given.target and not task.default_target:
        raise EdgeflError(
            f"The task {name} learns from its input alone, and would ignore data.target. Remove "
            'it, or set data.task = "seq2seq" to learn the target from the input.'
        )
    is_used = {
        "missing": bool(task.columns().missing),
        "labels": task.role == "encoder" and name not in ("regress", "span-qa"),
        "max_tokens": task.modality.reads_tokens,
    }
    for key, used in is_used.items():
        if getattr(given, key) and not used:
            raise EdgeflError(
                f"The task {name} on {task.spec.modality} would ignore data.{key}. Remove it."
            )


def _check_inputs_are_known(spec: ModelSpec) -> None:
    """Without a sample, one or two inputs may as well be numbers as texts."""
    if spec.modality != "text" or spec.data.modality or spec.model.pretrained:
        return
    if spec.task in ("classify", "regress") and not any(map(_TEXT_NAME.search, spec.inputs)):
        raise EdgeflError(
            f"Nothing says whether {' and '.join(spec.inputs)} hold text or numbers. "
            'Give a file with --sample, or set data.modality to "text" or "table".'
        )


def _resolve_data(data: DataSettings) -> DataSettings:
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
