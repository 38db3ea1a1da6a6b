"""Puts back the release before the present one, which an earlier job may have made."""

import os
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from edgefl.rounds.gateway_state import GatewayState
from edgefl.rounds.rollout import rolled_back
from edgefl.storage.tensors import TensorFiles
from edgefl.wire.messages import Release, Version, read_release
from edgefl_gateway.jobs import LAST_ROUND, RELEASE, SERVED, assign, keep_models
from edgefl_gateway.privacy import SPENT_BEFORE, check_room_for_rounds
from edgefl_gateway.records import Assignment, EarlierRelease, ReleaseBook, ReleaseNote
from edgefl_gateway.releases import noted, signer
from edgefl_gateway.store import TENSORS, GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder


def roll_back(store: GatewayStore, *, retrain: bool) -> Release:
    """With `retrain`, the job also goes on from those weights, and makes up the lost rounds."""
    book, assignment, progress = store.book(), store.assignment(), store.progress()
    if book.previous is None:
        return _to_earlier_job(store, retrain)
    earlier, done, role = read_release(book.previous.signed), progress.version.round, store.role()
    role.check_rollback(earlier.version, retrain=retrain)
    if retrain:
        role.check_more_rounds()
        check_room_for_rounds(assignment, progress)
    releases = replace(
        rolled_back(book.releases, earlier, signer(store)),
        score=book.previous.score,
        standards=book.previous.standards,
        decided=done + retrain,
        refusal="the operator rolled it back",
    )
    assert releases.current
    release, weights = read_release(releases.current), store.tensors.load(book.previous.weights)
    notes = noted(
        book.notes, _note(release, releases.score), current="refused", previous="replaced"
    )
    with store.database.transaction():
        if retrain:
            # A round of its own, so that versions only ever rise. No step leads to it.
            version = Version(done + 1, earlier.version.sha256)
            # The notes stay: what the undone rounds published cannot be taken back.
            restarted = replace(progress, version=version, earlier=())
            store.commit(GatewayState(restarted, weights, {}), None, [])
            rounds = assignment.job.rounds + version.round - earlier.version.round
            store.save_job(replace(assignment.job, rounds=rounds))
        book = replace(book, releases=releases, weights=book.previous.weights, previous=None)
        store.database.put("releases", replace(book, notes=notes))
        store.record(
            "rollback", number=release.number, round=earlier.version.round, retrain=retrain
        )
    store.prune()
    return release


def _to_earlier_job(store: GatewayStore, retrain: bool) -> Release:
    """That job comes back under a new number, since devices accept no lower one."""
    book, present = store.book(), store.assignment()
    target = _target(store, book)
    earlier, kept = read_release(target.kept.signed), target.kept
    source = store.job_folder(target.assignment.number)
    weights = TensorFiles(source / TENSORS).load(kept.weights)
    assignment = replace(
        _resumed(target.assignment, earlier.version, retrain),
        number=present.number + 1,
        paused=present.paused,
    )
    keep_models(store)
    with new_folder(store.job_folder(assignment.number)) as folder:
        models = {source / name for name in (SERVED, RELEASE, LAST_ROUND, TENSORS)}
        shutil.copytree(
            source,
            folder,
            copy_function=os.link,
            dirs_exist_ok=True,
            ignore=lambda parent, names: [name for name in names if Path(parent, name) in models],
        )
    with store.database.transaction():
        assign(store, assignment)
        progress = replace(store.progress(), version=earlier.version)
        store.commit(GatewayState(progress, weights, {}), None, [])
        releases = replace(
            rolled_back(store.book().releases, earlier, signer(store)),
            score=kept.score,
            standards=kept.standards,
            decided=earlier.version.round,
        )
        assert releases.current
        release = read_release(releases.current)
        notes = (_note(release, kept.score),)
        store.database.put(
            "releases", ReleaseBook(releases, store.checkpoint().weights, notes=notes)
        )
        store.record(
            "rollback", number=release.number, round=earlier.version.round, retrain=retrain
        )
    store.prune()
    return release


def _target(store: GatewayStore, book: ReleaseBook) -> EarlierRelease:
    earlier = book.earlier if book.releases.current else book.earlier[:-1]
    if not earlier:
        raise EdgeflError(f"{store.folder}: there is no earlier release to go back to.")
    number = earlier[-1].assignment.number
    if not earlier[-1].kept.weights:
        raise EdgeflError(
            f"{store.folder}: the earlier release is job {number}'s, whose method cannot serve "
            "it once the job is replaced. `edgefl gateway new-job` trains it again."
        )
    if not (store.job_folder(number) / TENSORS).is_dir():
        raise EdgeflError(
            f"{store.job_folder(number)} held the earlier release, and is gone. "
            "A backup holds only the job of its time."
        )
    return earlier[-1]


def _resumed(assignment: Assignment, version: Version, retrain: bool) -> Assignment:
    job = assignment.job
    private = job.privacy.epsilon is not None
    if private and retrain:
        raise EdgeflError(SPENT_BEFORE)
    if private:
        job = replace(job, round=replace(job.round, new_rows=None))
    if not retrain:
        job = replace(job, rounds=version.round)
    return replace(assignment, table=job.to_table(), only_serves=private)


def _note(release: Release, score: float | None) -> ReleaseNote:
    now = int(time.time())
    return ReleaseNote(release.number, release.version.round, "current", score, "rollback", now)
