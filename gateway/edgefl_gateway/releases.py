"""Keeps the book of releases: what is served, what was before, and what was refused."""

import logging
import time

from msgspec.structs import replace

from edgefl.rounds.gateway_state import GatewayState, SaveReleases
from edgefl.rounds.rollout import Sign, reissued
from edgefl.wire.keys import Signed
from edgefl.wire.messages import Release, Version, read_release
from edgefl_gateway.privacy import check_room_for_rounds
from edgefl_gateway.records import Kept, ReleaseNote
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError

log = logging.getLogger(__name__)

NOTES_KEPT = 20


def signer(store: GatewayStore) -> Sign:
    identity, package = store.setup().identity, store.assignment().package

    def sign(number: int, version: Version, probe: tuple[float, ...]) -> Signed:
        return identity.signed("release", Release(number, version, package, probe))

    return sign


def _noted(
    notes: tuple[ReleaseNote, ...], new: ReleaseNote, **moves: str
) -> tuple[ReleaseNote, ...]:
    """`moves` says what becomes of the notes in each state."""
    older = [replace(n, state=moves.get(n.state, n.state)) for n in notes if n.state != "trial"]
    return (*older, new)[-NOTES_KEPT:]


def save_releases(store: GatewayStore, save: SaveReleases) -> None:
    book, reason = store.book(), save.releases.refusal if save.event == "refused" else ""
    note = ReleaseNote(save.number, save.round, save.event, save.score, reason, int(time.time()))
    before, notes = book.releases, _noted(book.notes, note)
    if save.event == "current":
        notes = _noted(book.notes, note, current="previous", previous="replaced")
        previous = (
            Kept(before.current, book.weights, before.score, before.standards)
            if before.current
            else None
        )
        weights = store.tensors.save(save.weights) if save.weights else store.checkpoint().weights
        book = replace(book, weights=weights, previous=previous)
    elif (current := save.releases.current) and current != before.current:
        again = read_release(current)
        note = ReleaseNote(
            again.number, again.version.round, "current", before.score, "", note.time
        )
        notes = _noted(notes, replace(note, reason="put back"), current="replaced")
    with store.database.transaction():
        store.database.put("releases", replace(book, releases=save.releases, notes=notes))
        store.record(
            "release", state=save.event, number=save.number, round=save.round, reason=reason
        )
    store.prune()
    if reason:
        log.warning("the model of round %d is refused: %s", save.round, reason)
    else:
        how = "is on trial" if save.event == "trial" else "goes to every device"
        log.info("release %s, from round %d, %s", save.number, save.round, how)


def roll_back(store: GatewayStore, *, retrain: bool) -> Release:
    """With `retrain`, the job also goes on from those weights, and makes up the lost rounds."""
    book, assignment, progress = store.book(), store.assignment(), store.progress()
    if book.previous is None:
        raise EdgeflError(f"{store.folder}: this job has no earlier release to go back to.")
    earlier, done, role = read_release(book.previous.signed), progress.version.round, store.role()
    role.check_rollback(earlier.version, retrain=retrain)
    if retrain:
        role.check_more_rounds()
        check_room_for_rounds(assignment.job, progress)
    releases = replace(
        reissued(book.releases, earlier, signer(store)),
        trial=None,
        score=book.previous.score,
        standards=book.previous.standards,
        decided=done + retrain,
        refusal="the operator rolled it back",
    )
    assert releases.current
    release, weights = read_release(releases.current), store.tensors.load(book.previous.weights)
    note = ReleaseNote(
        release.number,
        earlier.version.round,
        "current",
        releases.score,
        "rollback",
        int(time.time()),
    )
    notes = _noted(book.notes, note, current="refused", previous="replaced")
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
