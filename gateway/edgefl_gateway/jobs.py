"""Gives a fleet a job, and pauses, extends or replaces it."""

import hashlib
import math
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgefl.job import BASELINES, Job
from edgefl.methods import method_of
from edgefl.privacy.fleet_budget import small_fleet_warning
from edgefl.rounds.gateway_state import GatewayState, JobProgress, Releases
from edgefl.rounds.roster import Remembered
from edgefl.storage.lock import interrupting, locked
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.messages import Version
from edgefl_gateway.evaluator import evaluate
from edgefl_gateway.privacy import check_budget, check_room_for_rounds, with_bound
from edgefl_gateway.records import Assignment, Checkpoint, ReleaseBook
from edgefl_gateway.store import PACKAGE, PACKAGE_ARCHIVE, GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.weights import Shapes, weights_sha256


class JobSource(NamedTuple):
    """What a new job is made from."""

    job: Job
    sample: Path | None
    validation: Path | None
    simulated: bool = False


def max_update_bytes(shapes: Shapes) -> int:
    """Room for every value as float32 and a plan, which no honest update exceeds."""
    return sum(4 * (math.prod(shape) + math.prod(shape[:-1])) for shape in shapes.values()) + 2**16


def build_job(store: GatewayStore, number: int, source: JobSource) -> Assignment:
    """Makes the job's folder, which changes nothing until `assign`."""
    job, method = source.job, method_of(source.job)
    if job.method in BASELINES:
        raise EdgeflError(f'method "{job.method}" is a baseline, for `edgefl simulate` only.')
    if method.only_simulated and not source.simulated:
        raise EdgeflError(method.only_simulated)
    check_budget(job)
    # Imported late: it needs torch, and bad arguments should fail at once.
    from edgefl.training.packages import build_job_package

    with new_folder(store.job_folder(number)) as folder:
        package = build_job_package(folder / PACKAGE, job, source.sample or source.validation)
        if too_small := small_fleet_warning(job, package.shapes):
            raise EdgeflError(too_small)
        strategy = method.strategy(package)
        if max_update_bytes(strategy.common(strategy.shapes)) > MAX_MESSAGE_BYTES:
            raise EdgeflError(
                f"The model has {package.trainable_parameters:,} trainable parameters, and a fleet "
                "carries about 55 million. Choose a smaller one, or train adapters."
            )
        validation = (
            _copy_validation(package, source.validation, folder) if source.validation else None
        )
        method.write_parts(package)
        for_devices = method.parts(package).get("device", package)
        archive = archive_package(for_devices, folder / PACKAGE_ARCHIVE)
        job = with_bound(method.resolved(package), package)
        return Assignment(number, job.to_table(), archive, validation)


def assign(store: GatewayStore, assignment: Assignment, score_to_beat: float | None = None) -> None:
    """Release numbers go on rising, and devices serve the last job's release until the next."""
    package = ModelPackage(store.job_folder(assignment.number) / PACKAGE)
    strategy = method_of(assignment.job).strategy(package)
    weights = strategy.first_weights()
    version = Version(0, weights_sha256(strategy.common(weights)))
    before = store.database.get("checkpoint", Checkpoint)
    known = before.progress.members if before else {}
    members = {name: Remembered(serves_only=True) for name in known if known[name].serves_only}
    releases = Releases(store.book().releases.last_number, score=score_to_beat)
    with store.database.transaction():
        store.database.put("assignment", assignment)
        store.database.put("releases", ReleaseBook(releases))
        store.database.delete("round")
        store.commit(GatewayState(JobProgress(version, members=members), weights, {}), None, [])
        store.record(
            "job",
            number=assignment.number,
            rounds=assignment.job.rounds,
            kit=assignment.package.hex(),
        )
    store.prune()


def replace_job(store: GatewayStore, source: JobSource) -> int:
    with locked(store.folder, "building"):
        assignment = build_job(store, store.assignment().number + 1, source)
        with interrupting(store.folder):
            old = store.assignment()
            assign(store, replace(assignment, paused=old.paused), _score_to_beat(store, assignment))
            shutil.rmtree(store.job_folder(old.number))
    return assignment.number


def set_paused(store: GatewayStore, paused: bool) -> None:
    with interrupting(store.folder), store.database.transaction():
        store.database.put("assignment", replace(store.assignment(), paused=paused))
        store.record("pause" if paused else "resume", round=store.progress().version.round)


def extend(store: GatewayStore, more: int) -> int:
    with interrupting(store.folder), store.database.transaction():
        job, progress = store.assignment().job, store.progress()
        store.role().check_more_rounds()
        check_room_for_rounds(job, progress)
        rounds = max(job.rounds, progress.version.round) + more
        store.save_job(replace(job, rounds=rounds))
        store.record("extension", rounds=rounds)
    return rounds


def _score_to_beat(store: GatewayStore, new: Assignment) -> float | None:
    """The served model's score on the new validation file, if both jobs answer one question."""
    folder, old = store.job_folder(new.number), store.package()
    before, after = old.spec, ModelPackage(folder / PACKAGE).spec
    same = all(
        getattr(before.data, key) == getattr(after.data, key)
        for key in ("task", "inputs", "target", "labels", "window", "group")
    )
    if store.method().collects_models:
        return None  # the gateway has never held a model
    # A language model's loss depends on its vocabulary.
    if not (same and before.data.target and new.validation and store.book().releases.current):
        return None
    served = store.strategy().served(store.released_weights(), {})
    with tempfile.TemporaryDirectory(dir=store.folder) as scratch:
        score = evaluate(old, served, folder / new.validation, Path(scratch)).score
    return score.value if score else None


def archive_package(package: ModelPackage, path: Path) -> bytes:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(package.folder.iterdir()):
            archive.write(file, file.name)
    return hashlib.sha256(path.read_bytes()).digest()


def _copy_validation(package: ModelPackage, source: Path, folder: Path) -> str:
    load_examples(package, source)
    if source.is_dir():
        return shutil.copytree(source, folder / "validation").name
    return shutil.copyfile(source, folder / f"validation{source.suffix}").name
