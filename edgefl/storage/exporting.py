"""Writes a bundle where a user asks, without destroying anything else."""

from pathlib import Path

from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.package import ModelPackage
from edgefl_models.spec import BUNDLE_FILES, SPEC_FILE, WEIGHTS_FILE
from edgefl_models.weights import Weights


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def check_replaceable(path: Path) -> None:
    """Only an empty folder or an earlier bundle gives way to a bundle."""
    if is_vacant(path):
        return
    if not all((path / name).is_file() for name in (SPEC_FILE, WEIGHTS_FILE)):
        raise EdgeflError(f"{path} exists and is not a bundle. Name a new or an empty folder.")
    for entry in path.iterdir():
        if entry.name not in BUNDLE_FILES:
            raise EdgeflError(f"{path} holds {entry.name}, which is no part of a bundle. Move it.")


def write_part(part: ModelPackage, whole: Weights, folder: Path, *, link: bool = True) -> None:
    """The bundle of a part of a model, from the whole model's weights."""
    folder.mkdir(exist_ok=True)
    write_bundle(part, {name: whole[name] for name in part.shapes}, folder, link=link)


def export_bundle(package: ModelPackage, weights: Weights, path: Path) -> None:
    check_replaceable(path)
    with new_folder(path) as folder:
        write_bundle(package, weights, folder, link=False)
