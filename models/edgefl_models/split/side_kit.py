"""Writes a kit with only what one side holds, and that side's graphs."""

import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from safetensors import safe_open
from safetensors.torch import save_file

from edgefl_models.backbones.base import Runtime
from edgefl_models.blueprint import (
    BASE_FILE,
    BLUEPRINT_FILE,
    INITIAL_FILE,
    LAYOUT_FILE,
    SIDE_FILE,
    TOKENIZER_FILE,
)
from edgefl_models.export.tracing import write_graphs
from edgefl_models.kit import Kit
from edgefl_models.split.cut import Placement, Side, SideRecord
from edgefl_models.split.parts import Parts


def write_side_kit(placement: Placement, side: Side, folder: Path) -> Kit:
    whole = placement.kit.folder
    folder.mkdir()
    (folder / BLUEPRINT_FILE).write_bytes(msgspec.json.encode(placement.blueprint(side)))
    (folder / SIDE_FILE).write_bytes(msgspec.json.encode(SideRecord(1, side, placement.cut)))
    for name in (TOKENIZER_FILE, LAYOUT_FILE):
        if (whole / name).exists():
            shutil.copyfile(whole / name, folder / name)
    _copy_tensors(whole, folder, BASE_FILE, lambda name: placement.holds(side, f"backbone.{name}"))
    if side == "device":  # the gateway takes its first weights from the whole kit
        _copy_tensors(whole, folder, INITIAL_FILE, lambda name: placement.holds(side, name))
    kit = Kit(folder)
    parts = Parts(Placement(kit, placement.cut), side, Runtime(exporting=True))
    write_graphs(folder, parts.network, kit.blueprint, graphs=parts.graphs())
    return kit


def _copy_tensors(source: Path, target: Path, file: str, wanted: Callable[[str], bool]) -> None:
    if not (source / file).exists():
        return
    with safe_open(source / file, "pt") as tensors:
        names = filter(wanted, tensors.keys())
        save_file({name: tensors.get_tensor(name) for name in names}, target / file)
    shutil.copymode(source / file, target / file)
