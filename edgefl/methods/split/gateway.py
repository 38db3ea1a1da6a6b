"""The gateway in a split job: its layers in training, and in each release."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefl.methods import method_of
from edgefl.methods.split.call_server import CallServer
from edgefl.methods.split.copies import Copies
from edgefl.methods.split.crossing import Crossing
from edgefl.methods.split.gateway_client import job_mark
from edgefl.methods.split.inference import Inference
from edgefl.methods.split.round import SplitCoordinator
from edgefl.roles.gateway import GatewayRole
from edgefl.rounds.coordinator import Coordinator
from edgefl.storage.exporting import write_part
from edgefl.storage.tensors import TensorFiles
from edgefl.transport.link import Packet
from edgefl.wire.envelope import parse
from edgefl.wire.messages import Version
from edgefl_models.choices import Choices
from edgefl_models.package import ModelPackage
from edgefl_models.serving.sessions import Sessions

if TYPE_CHECKING:
    from edgefl.methods.split.model.remote_part import RemotePart


class SplitGatewayRole(GatewayRole):
    """Split learning's part in the gateway. One that only serves never loads torch."""

    _copies: Copies | None = None  # for training, so only the present job has them

    def coordinator(self, *arguments: Any, paused: bool) -> Coordinator:
        self._crossing, self._choices = Crossing(self.job, self.context.package), Choices()
        self._building = threading.Lock()
        self._copies = Copies(self.job, self._crossing, self._new_part)
        return SplitCoordinator(*arguments, places=self._copies, paused=paused)

    def start(
        self, publish: Callable[[str, bytes], object], post: Callable[[object], None]
    ) -> None:
        self.answer_for(self.store.tensors, self.store.release_files(), publish)

    def answer_for(
        self,
        tensors: TensorFiles,
        releases: dict[Version, str],
        publish: Callable[[str, bytes], object],
    ) -> None:
        crossing = Crossing(self.job, self.context.package)
        own = method_of(self.job).parts(self.context.package)["gateway"]
        self._engines = Engines(own, tensors, releases, self.store.scratch)
        inference = Inference(crossing, self._engines.engine_for)
        self._server = CallServer(self.context, crossing, self._copies, inference, publish)

    def is_called_by(self, packet: Packet) -> bool:
        return parse(packet.payload).header.incarnation == job_mark(self.context.package_hash)

    def stop(self) -> None:
        self._server.close()

    def on_call(self, packet: Packet) -> None:
        self._server.receive(packet)

    def take_sent_bytes(self) -> int:
        return self._server.take_sent_bytes()

    def on_tick(self, now: float) -> None:
        self._server.on_tick(now)

    def on_releases(self) -> None:
        self._engines.files = self.store.release_files()

    def _new_part(self) -> RemotePart:
        with self._building:
            import torch

            from edgefl.methods.split.model.remote_part import RemotePart
            from edgefl_models.architectures.base import Runtime

            # The cores go to different devices, and a result does not depend on their number.
            torch.set_num_threads(1)
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            return RemotePart(
                self._crossing.placement, Runtime(device=device, choices=self._choices)
            )


class Engines:
    """The gateway's part of each release in `files` on ONNX Runtime, loaded when first needed."""

    def __init__(
        self, package: ModelPackage, tensors: TensorFiles, files: dict[Version, str], scratch: Path
    ) -> None:
        self.files = files
        self._package, self._tensors, self._scratch = package, tensors, scratch
        self._loaded: dict[Version, Sessions] = {}
        self._loading = threading.Lock()

    def engine_for(self, version: Version) -> Sessions | None:
        with self._loading:
            files = self.files
            self._loaded = {each: held for each, held in self._loaded.items() if each in files}
            if version in files and version not in self._loaded:
                self._loaded[version] = self._load(files[version])
            return self._loaded.get(version)

    def _load(self, file: str) -> Sessions:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            write_part(self._package, self._tensors.load(file), Path(folder))
            return Sessions(Path(folder), threads=1)
