from collections import Counter

import pytest

from edgefl.aggregation.norm_bound import NormBound
from edgefl.harness.rehearsal import BrokenPromise, rehearse
from edgefl.harness.rehearsal.play import FIRST_OPERATED_SEED, FIRST_SECURE_SEED
from edgefl.rounds import follower, recalling, rollout, serving
from edgefl.rounds.backoff import Backoff
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.masked_participant import MaskedParticipant
from edgefl.rounds.open_round import OpenRound
from edgefl.rounds.participant import Participant
from edgefl.rounds.roster import RosterEntry
from edgefl.wire.messages import Verdict


def test_promise_holds_under_every_kind_of_fault():
    seen = Counter()
    for seed in range(400):
        ending = rehearse(seed)
        seen += ending.faults + ending.updates
    assert set(seen) == {
        *("lost", "repeated", "reordered", "crash", "kill", "cut", "leave", "pause"),
        *("corrupt_weights", "lose_weights", "lose_bundle", "garble_update"),
        *("counted", "taken back"),
    }


def test_promise_holds_under_secure_aggregation_and_each_sum_is_the_plain_one():
    endings = [rehearse(FIRST_SECURE_SEED + seed) for seed in range(30)]
    assert sum(ending.updates["taken back"] for ending in endings) > 0


@pytest.mark.parametrize("seed", [979, 1213])
def test_an_update_that_the_norm_bound_shrinks_breaks_no_promise(seed, monkeypatch):
    factors, seen = NormBound.band_factors, set()

    def noting(self):
        seen.update((found := factors(self)).values())
        return found

    monkeypatch.setattr(NormBound, "band_factors", noting)
    rehearse(seed)
    assert min(seen) < 1


def test_update_offered_to_a_second_sum_is_caught(monkeypatch):
    order = MaskedParticipant._order

    def repeating(self, call):
        return (train := order(self, call)) and train._replace(fresh_draws=False)

    monkeypatch.setattr(MaskedParticipant, "_order", repeating)
    with pytest.raises(BrokenPromise, match="two sums"):
        for seed in range(100):
            rehearse(FIRST_SECURE_SEED + seed)


def test_seed_replays_event_for_event():
    first, second = [], []
    assert rehearse(7, first.append) == rehearse(7, second.append)
    assert first == second and len(first) > 20


def broadcast_before_the_commit(patch):
    close = Coordinator._close
    patch(Coordinator, "_close", lambda *arguments: close(*arguments)[::-1])


def add_a_repeated_update_again(patch):
    judge = Coordinator._judge

    def careless(self, device, update):
        if self.round:
            self.round.held.pop(device, None)
        return judge(self, device, update)

    patch(Coordinator, "_judge", careless)


def forget_what_was_counted_on_restart(patch):
    start = Coordinator.__init__

    def forgetful(self, *arguments):
        start(self, *arguments)
        self.state.progress.counted.clear()

    patch(Coordinator, "__init__", forgetful)


def take_held_for_counted(patch):
    on_verdict = Participant._on_verdict

    def trusting(self, verdict, fresh):
        held = verdict and verdict.outcome == "held"
        return on_verdict(self, Verdict(verdict.update, "counted") if held else verdict, fresh)

    patch(Participant, "_on_verdict", trusting)


def take_back_a_counted_update(patch):
    on_verdict = Participant._on_verdict

    def muddled(self, verdict, fresh):
        counted = verdict and verdict.outcome == "counted"
        return on_verdict(self, Verdict(verdict.update, "late") if counted else verdict, fresh)

    patch(Participant, "_on_verdict", muddled)


def serve_without_checking_the_hash(patch):
    def install(self, version, weights):
        if self._wanted is None or self._wanted[0].version != version:
            return []
        return [self._hand_over(weights)]

    patch(follower.Follower, "_install", install)


def close_without_the_quorum(patch):
    patch(OpenRound, "may_close", lambda self, now: bool(self.held))


def never_repair_weights(patch):
    patch(follower.Follower, "on_snapshot", lambda *_: [])


def never_try_again(patch):
    fires = Backoff.fires

    def once(self, now):
        fired = fires(self, now)
        self._due += 1e9 * fired
        return fired

    patch(Backoff, "fires", once)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (broadcast_before_the_commit, "never committed"),
        (add_a_repeated_update_again, "in the sum twice"),
        (forget_what_was_counted_on_restart, "counted twice"),
        (take_held_for_counted, "neither counted nor taken back"),
        (take_back_a_counted_update, "both counted and taken back"),
        (serve_without_checking_the_hash, "did not release"),
        (close_without_the_quorum, "without its quorum"),
        (never_repair_weights, "does not end"),
        (never_try_again, "does not end"),
    ],
)
def test_fault_planted_in_the_rules_is_caught(monkeypatch, plant, finding):
    def catches(seed):
        try:
            rehearse(seed)
        except BrokenPromise as broken:
            assert f"rehearsal {seed}`" in str(broken)
            return finding in str(broken)

    plant(monkeypatch.setattr)
    assert any(map(catches, range(2000)))


def test_no_connected_device_keeps_a_withdrawn_model_whatever_the_operator_does():
    seen = Counter()
    for seed in range(150):
        seen += rehearse(FIRST_OPERATED_SEED + seed).faults
    assert all(seen[each] > 10 for each in ("new_job", "rollback", "revoke", "restore_backup"))


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "finding"),
    [
        (serving, "must_stop_serving", lambda *_: False, "keeps a withdrawn model"),
        (rollout, "withdrawing", lambda releases, *_: releases, "keeps a withdrawn model"),
        (recalling, "needs_rollback", lambda *_: False, "lacks the fleet's release"),
        (rollout.Rollout, "carried_over_for", lambda *_: None, "lacks the fleet's release"),
        (RosterEntry, "take", lambda self, status: setattr(self, "status", status), "not name"),
    ],
)
def test_fault_planted_in_what_is_served_is_caught(monkeypatch, owner, name, stand_in, finding):
    def catches(seed):
        try:
            rehearse(FIRST_OPERATED_SEED + seed)
        except BrokenPromise as broken:
            return finding in str(broken)

    monkeypatch.setattr(owner, name, stand_in)
    assert any(map(catches, range(1000)))
