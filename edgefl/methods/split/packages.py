"""The two packages that a split job keeps beside the whole model's, and their bundles."""

from pathlib import Path

from edgefl.job import Job
from edgefl.methods.split.crossing import Crossing
from edgefl.methods.split.defences.catalogue import check_fit
from edgefl.methods.split.model.cut import SIDES, Side
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights


def build_side_packages(job: Job, whole: ModelPackage) -> ModelPackage:
    """Returns the one that devices get. Calling this loads torch."""
    from edgefl.methods.split.model.side_package import write_side_package

    crossing = Crossing(job, whole)
    check_fit(job.split.defence, placement := crossing.placement)
    if not any(placement.learns(side, name) for side in SIDES for name in whole.shapes):
        raise EdgeflError(
            'With split.tune "device" nothing would learn, as a device has no trainable weight. '
            "Raise split.head_layers."
        )
    if crossing.max_request_bytes > MAX_MESSAGE_BYTES:
        raise EdgeflError(
            f"A batch's activations may take {crossing.max_request_bytes / 1e6:,.0f} MB, and a "
            f"message carries {MAX_MESSAGE_BYTES / 1e6:,.0f}. Lower train.batch or data.max_tokens."
        )
    for side in SIDES:
        write_side_package(placement, side, _folder_of(whole, side))
    return side_package(whole, "device")


def side_package(whole: ModelPackage, side: Side) -> ModelPackage:
    return ModelPackage(_folder_of(whole, side))


def write_side_bundle(
    whole: ModelPackage, side: Side, weights: Weights, folder: Path, *, link: bool = True
) -> None:
    """`weights` are the whole model's."""
    package = side_package(whole, side)
    folder.mkdir(exist_ok=True)
    write_bundle(package, {name: weights[name] for name in package.shapes}, folder, link=link)


def is_split(whole: ModelPackage) -> bool:
    return _folder_of(whole, "device").is_dir()


def _folder_of(whole: ModelPackage, side: Side) -> Path:
    return whole.folder.with_name(f"{side}-kit")
