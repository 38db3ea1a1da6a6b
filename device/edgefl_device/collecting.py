"""`device collect`: writes out the device's own model, from its peers if it has to."""

import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

from edgefl.methods import method_of
from edgefl.roles.device import OwnerChoices
from edgefl.storage.exporting import check_replaceable, new_bundle
from edgefl.storage.lock import locked
from edgefl.uplink.membership import job_in
from edgefl_device.agent import Agent
from edgefl_device.member import Duties
from edgefl_device.store import DeviceStore, StoredBundle
from edgefl_models.errors import EdgeflError

GATEWAY_PATIENCE_S = 30.0


def collect(
    store: DeviceStore, path: Path, without: Sequence[str], stop: threading.Event
) -> StoredBundle:
    check_replaceable(path)
    offer, version = store.membership().offer, store.standing().version
    job = job_in(offer) if offer else None
    if job is None or not method_of(job).collects_models:
        raise EdgeflError(
            f"{store.folder}: in this job the gateway has the model. Use `edgefl gateway export`."
        )
    if version is None or not job.ends_with(version.round):
        raise EdgeflError(f"{store.folder}: the job has not ended. Keep `edgefl device run` going.")
    # After a rollback the release is of an earlier round, and that one is written.
    current = version in store.bundled() and not store.damage_in(store.standing().served)
    if not current:
        with locked(store.folder):
            current = _fetch(store, without, stop)
    standing = store.standing()
    if not (current and standing.served) or (
        standing.release.refusal and standing.served.version != version
    ):
        cause = standing.release.refusal or "nothing was collected. Is the gateway running?"
        raise EdgeflError(f"{store.folder}: {cause}")
    with new_bundle(path) as folder:
        for file in store.path_of(standing.served).iterdir():
            shutil.copyfile(file, folder / file.name)
    return standing.served


def _fetch(store: DeviceStore, without: Sequence[str], stop: threading.Event) -> bool:
    """The gateway offers its release again, and names today's peers. False if it gave up."""
    store.forget_refusal()
    agent = Agent(store, Duties(owner=OwnerChoices(without=tuple(without))))

    def give_up_unless_in_touch() -> None:
        if not (agent.member and agent.member.rules.in_touch):
            stop.set()

    timer = threading.Timer(GATEWAY_PATIENCE_S, give_up_unless_in_touch)
    timer.daemon = True
    timer.start()
    try:
        agent.run(stop, until_done=True)
    finally:
        timer.cancel()
    return bool(agent.member and agent.member.rules.done and agent.member.rules.in_touch)
