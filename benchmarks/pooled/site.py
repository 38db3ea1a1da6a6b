"""A pool of devices that learn a text, each in a process of its own."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.faults.site import GATEWAY, Site
from edgefl.bench.workloads import copy_data
from edgefl.harness.brokers import Broker, installed
from edgefl.harness.processes import Child
from edgefl.simulation.fleet import EDGEFL
from edgefl_models.data import hold_out, partition
from edgefl_models.package import ModelPackage
from edgefl_models.settings import DataSettings

TEXT = {"text.txt": "tinyshakespeare/input.txt"}
LANGUAGE_JOB = (
    "method=pooled-experts data.task=causal-lm data.max_tokens=64 model.name=moe model.heads=4 "
    "model.top_k=2 train.batch=16"
)


class PoolSite(Site):
    """A round goes on with fewer than all devices. `source` says which text they learn."""

    def __init__(
        self, folder: Path, broker: Broker, devices: int, stack: ExitStack, data_dir: Path | None
    ) -> None:
        super().__init__(folder, broker, devices, stack)
        self.source, data = copy_data(data_dir, TEXT, folder), DataSettings(task="causal-lm")
        (texts := folder / "texts").mkdir()
        self._sample, self.test = hold_out(folder / "text.txt", data, texts, 0)
        shares = partition(self._sample, data, "iid", devices, texts, 0)
        self.data = {share.name: share.path for share in shares}

    @property
    def package(self) -> ModelPackage:
        return ModelPackage(self.folder / GATEWAY / "job-1" / "kit")

    def begin(self, settings: str) -> None:
        count = len(self.data)
        rounds = f"round.min_devices={count} round.quorum={count - 1}"
        self.found(*f"{LANGUAGE_JOB} {rounds} {settings}".split())
        self.start_all()

    def start(self, name: str, launcher: Sequence[str] = EDGEFL) -> Child:
        # The shell puts the owner's consent last, and then becomes the device.
        consenting = ["/bin/sh", "-c", 'exec "$@" --share-experts', "sh", *launcher]
        return super().start(name, launcher if name == GATEWAY else consenting)


@contextmanager
def open_pool(devices: int, data_dir: Path | None) -> Iterator[PoolSite]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefl-"))
        broker = stack.enter_context(Broker("mosquitto" if installed("mosquitto") else "embedded"))
        yield PoolSite(Path(folder).resolve(), broker, devices, stack, data_dir)
