"""Opens a release in a device's folder for predictions."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edgefl.job.plugins import METHODS
from edgefl_device.store import DeviceStore
from edgefl_models.serving import Predictor
from edgefl_models.serving.own_normal import OwnNormal
from edgefl_models.spec import GRAPH_FILE


def open_release(bundle: Path, threads: int | None = None) -> Predictor:
    @contextmanager
    def folder() -> Iterator[DeviceStore]:
        store = DeviceStore(bundle.parents[1])
        with closing(store.database):
            yield store

    # A release outlives its job, so the present job's method need not be the one that made it.
    for _, method in () if (bundle / GRAPH_FILE).exists() else METHODS.working():
        if predictor := method.open_part(bundle, folder, threads):
            return predictor
    return Predictor(bundle, threads=threads, normal=OwnNormal(bundle.parents[1]))
