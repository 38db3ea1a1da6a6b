"""`gateway export`."""

from pathlib import Path

from edgefl.methods import make_strategy
from edgefl.methods.split.model.cut import SIDES
from edgefl.methods.split.packages import write_side_bundle
from edgefl.storage.database import Damaged
from edgefl.storage.exporting import export_bundle, is_vacant
from edgefl.wire.messages import read_release
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.mixture_layout import mixture_in
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights


def export_model(
    store: GatewayStore, path: Path, *, adapters: bool, parts: bool, last_round: bool
) -> int:
    """Returns the round whose weights it wrote."""
    if store.assignment().job.pools_experts:
        raise EdgeflError(
            f"{store.folder}: with pooled experts the gateway holds no model. Export a device's "
            "with `edgefl device collect DIR BUNDLE`."
        )
    if parts and (adapters or not store.assignment().job.splits_model):
        raise EdgeflError('--parts is for method "split", and does not go with --adapters.')
    try:
        package, number, weights = _newest(store, last_round)
    except Damaged:
        # A running gateway may have pruned the file since its row was read.
        package, number, weights = _newest(store, last_round)
    if number == 0:
        raise EdgeflError(f"{store.folder}: no round is committed yet. Run the gateway first.")
    if not (adapters or parts):
        export_bundle(package, weights, path)
        return number
    if mixture_in(weights):
        raise EdgeflError(
            "This model is a mixture, with adapters for each expert. Drop --adapters."
        )
    if not is_vacant(path):
        raise EdgeflError(f"{path} exists and is not empty. Name a new folder.")
    with new_folder(path) as folder:
        if parts:
            for side in SIDES:
                write_side_bundle(package, side, weights, folder / side, link=False)
        else:
            from edgefl_models.architectures.pretrained.peft_export import export_adapters

            export_adapters(package, weights, folder)
    return number


def _newest(store: GatewayStore, last_round: bool) -> tuple[ModelPackage, int, Weights]:
    with store.database.transaction(write=False):
        if (release := store.book().releases.current) and not last_round:
            number, name = read_release(release).version.round, store.book().weights
        else:
            number, name = store.progress().version.round, store.checkpoint().weights
        package, weights = store.package(), store.tensors.load(name)
        method = make_strategy(store.assignment().job, package)
        return package, number, weights if method.personal else method.served(weights, {})
