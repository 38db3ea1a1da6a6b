"""Predicts with a release that holds only a model's ends, while the gateway runs the rest."""

import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgefl.job import Job
from edgefl.methods.split.crossing import Crossing
from edgefl.methods.split.defences import make_defence
from edgefl.methods.split.defences.catalogue import NONE
from edgefl.methods.split.gateway_client import GatewayClient
from edgefl.methods.split.inference import CalledStage
from edgefl.methods.split.model.cut import Part, Placement
from edgefl.methods.split.model.relay import LocalStage, Relay, Stage
from edgefl.methods.split.settings import SplitSettings
from edgefl.privacy.grants import ACTIVATIONS, allow_command
from edgefl.roles.device import DeviceFolder
from edgefl.transport.link import Connected, Link, Packet
from edgefl.uplink.membership import read_job
from edgefl.uplink.routes import Routes
from edgefl.wire import topics
from edgefl.wire.errors import Dropped
from edgefl_models.errors import EdgeflError, Unavailable
from edgefl_models.frames import DataFrame
from edgefl_models.graphs import Engine
from edgefl_models.serving import Predictor
from edgefl_models.spec import WEIGHTS_FILE
from edgefl_models.weights_file import read_weights


class SplitPredictor(Predictor):
    """A predictor for a device's release. It connects when asked, and anew after a failure."""

    def __init__(
        self,
        bundle: Path,
        folder: Callable[[], AbstractContextManager[DeviceFolder]],
        threads: int | None,
    ) -> None:
        super().__init__(bundle, threads=threads)
        self._device_folder, self._threads = folder, threads
        self._one_at_a_time = threading.Lock()
        self._relay: Relay | None = None

    def predict(self, rows: Iterable[Mapping[str, object]] | DataFrame) -> list[dict[str, object]]:
        with self._turn():
            return super().predict(rows)

    def predict_file(self, path: Path | str) -> Iterator[dict[str, object]]:
        with self._turn():
            yield from super().predict_file(path)

    def answer_windows(
        self, windows: Sequence[NDArray[np.float32]], series: Sequence[str]
    ) -> list[dict[str, object]]:
        with self._turn():
            return super().answer_windows(windows, series)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._one_at_a_time:
            try:
                yield
            except Unavailable:
                self._relay = None
                raise

    def _engine(self) -> Engine:
        with self._device_folder() as store:
            if store.has_ceiling():
                raise Unavailable(
                    "A split model shows the gateway each row that it answers, which this device's "
                    "privacy ceiling rules out. `edgefl device run --max-epsilon inf` lifts it."
                )
            if ACTIVATIONS not in store.grants():
                raise Unavailable(
                    "A split model shows the gateway each row that it answers, so this device's "
                    f"owner must first run {allow_command([ACTIVATIONS], store.folder)}."
                )
            self._relay = self._relay or self._connect(store)
        return self._relay

    def _connect(self, store: DeviceFolder) -> Relay:
        if (origin := store.origin_of(self._package.folder)) is None:
            raise Unavailable(
                "The fleet has gone on from this release, so the gateway no longer has its part "
                "of the model. `edgefl device run` fetches the next one."
            )
        job = read_job(origin.job)
        crossing = Crossing(job, self._package)
        placement, engine = crossing.placement, self._ends(job, crossing.placement)
        stages: dict[Part, Stage] = {
            part: LocalStage(engine, placement, part) for part in placement.parts("device")
        }
        client, link = _dial(store, job, origin.package)
        stages[placement.remote] = CalledStage(crossing, client.call, origin.version)
        relay = Relay(placement, stages)
        weakref.finalize(relay, link.__exit__)
        return relay

    def _ends(self, job: Job, placement: Placement) -> Engine:
        """A defence works inside the torch model, which then takes the place of the graphs."""
        if (split := SplitSettings.of(job)).defence == NONE:
            return self._sessions
        try:
            import torch
        except ImportError as error:
            raise EdgeflError(
                f'This job\'s split.defence "{split.defence}" needs torch to predict. '
                "Install edgefl as for a device that trains."
            ) from error
        from edgefl.methods.split.model.parts import Parts
        from edgefl_models.architectures.base import Runtime
        from edgefl_models.training.optimizer import load_weights

        threads = self._threads or torch.get_num_threads()
        torch.set_num_threads(threads)
        parts = Parts(placement, "device", Runtime(threads=threads)).eval()
        weights = read_weights(self._package.folder / WEIGHTS_FILE, self._package.spec.parameters)
        load_weights(parts, parts.spec, weights)
        parts.guard = make_defence(split.defence, split.strength, parts)
        return parts


def _dial(store: DeviceFolder, job: Job, package_hash: bytes) -> tuple[GatewayClient, Link]:
    """On a connection and a lane of its own, as `device run` may be on the broker too."""
    membership, patience_s = store.membership(), SplitSettings.of(job).patience_s
    suffix, connected = secrets.token_hex(4), threading.Event()

    def post(event: Packet | Connected) -> None:
        if isinstance(event, Connected):
            connected.set()
        else:
            with suppress(Dropped):
                client.receive(event.payload)

    client_id = membership.identity.client_id[: -len(suffix)] + suffix
    link = Link(lambda failed: route, client_id, post)
    client = GatewayClient(
        membership, f"{topics.CALLS}-{suffix}", patience_s, link.publish, package_hash
    )
    route = Routes(store, membership).main._replace(subscriptions=[client.topic])
    link.__enter__()
    if not connected.wait(patience_s):
        link.__exit__()
        cause = link.problem or "The broker does not answer."
        raise Unavailable(f"The gateway runs a part of this model. {cause}")
    return client, link
