"""Writes trained adapters in the format of Hugging Face's PEFT."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from edgefl_models.architectures.pretrained.families import family_of
from edgefl_models.architectures.pretrained.layout import ModelLayout, read_layout
from edgefl_models.errors import EdgeflError
from edgefl_models.files import SHARED, write_file
from edgefl_models.package import ModelPackage
from edgefl_models.settings import PRETRAINED_PREFIX
from edgefl_models.weights import Weights

_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


def export_adapters(package: ModelPackage, weights: Weights, folder: Path) -> None:
    """PEFT loads the folder onto AutoModel, or for a language task onto that task's model.

    Trained tensors that are not adapters, such as the head, go into head.safetensors.
    """
    name, role = package.spec.model.name, package.task.role
    modules = [key.removesuffix(".lora_a") for key in weights if key.endswith(".lora_a")]
    if not package.spec.model.pretrained or not modules:
        raise EdgeflError(
            f'This job trained "{name}" without adapters, so there are none to export. '
            "They need an hf: model and a train.lora_rank above 0."
        )
    if not package.modality.reads_tokens:
        raise EdgeflError(f'Only a text model\'s adapters can be exported, not those of "{name}".')
    layout = read_layout(package.folder)
    family = family_of(layout)
    prefix = "" if role == "encoder" else family.prefix
    adapters, targets, rest = {}, [], dict(weights)
    for module in modules:
        down, up = rest.pop(f"{module}.lora_a"), rest.pop(f"{module}.lora_b").T
        sources = family.sources(module.removeprefix("backbone."))
        # Matrices that are stacked here share their adapter's first half there.
        for source, part in zip(sources, np.split(up, _cuts(layout, len(sources))), strict=True):
            targets.append(prefix + source)
            adapters[f"base_model.model.{prefix}{source}.lora_A.weight"] = down
            adapters[f"base_model.model.{prefix}{source}.lora_B.weight"] = part
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(role),
        "base_model_name_or_path": name.removeprefix(PRETRAINED_PREFIX),
        "r": package.spec.train.lora_rank,
        "lora_alpha": package.spec.train.lora_rank,
        "target_modules": targets,
        "fan_in_fan_out": family.transposed,
        "inference_mode": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    if rest:
        _write_tensors(folder / "head.safetensors", rest)
    _write_tensors(folder / "adapter_model.safetensors", adapters)
    write_file(folder / "adapter_config.json", json.dumps(config, indent=2).encode(), SHARED)


def _cuts(layout: ModelLayout, parts: int) -> list[int] | int:
    """Queries may be wider than keys and values. Other stacked matrices are of one size."""
    queries, keys = layout.heads * layout.head_width, layout.key_heads * layout.head_width
    return [queries, queries + keys] if parts == 3 else parts


def _write_tensors(path: Path, tensors: Weights) -> None:
    write_file(
        path, save({key: np.ascontiguousarray(each) for key, each in tensors.items()}), SHARED
    )
