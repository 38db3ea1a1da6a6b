import math
from random import Random

import msgspec
import numpy as np
import pytest

from edgefl.harness.rehearsal.gateway import Disk, unsigned
from edgefl.harness.rehearsal.toy import CODEC, LINEAR_STRATEGY, SIZE, STRATEGY, identity_of
from edgefl.job import Job
from edgefl.job.tables import PrivacySettings, RoundSettings
from edgefl.privacy.secure_aggregation import records
from edgefl.privacy.secure_aggregation.client import ClientRecord, MaskingClient
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.gateway_state import Commit, GatewayState, JobProgress, Send
from edgefl.rounds.rollout import Rollout
from edgefl.wire.messages import Answer, Notice, Snapshot, Status, Update, Version, Want
from edgefl_models.weights import weights_sha256


class Table:
    """A coordinator, with the named devices present."""

    def __init__(self, names, secure_sum=False, **settings):
        weights = STRATEGY.first_weights()
        self.first = Version(0, weights_sha256(weights))
        self.disk = Disk(GatewayState(JobProgress(self.first), weights, {}))
        settings = RoundSettings(**{"min_devices": len(names), "release_every": 99} | settings)
        self.job = Job(round=settings, privacy=PrivacySettings(secure_sum=secure_sum))
        self.strategy = LINEAR_STRATEGY if secure_sum else STRATEGY
        self.now, self.commits, self.notices = 0.0, [], {}
        self.restart()
        for name in names:
            self.hear(name, Status("idle", rows=10))

    def restart(self):
        rollout = Rollout(self.job, self.disk.releases, unsigned, 0)
        self.rules = Coordinator(
            self.job, self.strategy, self.disk.state, rollout, self.disk, 0, Random(0)
        )
        self.wait(0)

    def perform(self, actions):
        for action in actions:
            if isinstance(action, Commit):
                self.disk.commit(action.state, action.step)
                self.commits.append(action.devices)
            elif isinstance(action, Send) and isinstance(action.message, Notice):
                self.notices[action.recipient] = action.message
        return actions

    def hear(self, name, message):
        return self.perform(self.rules.on_message(name, message, self.now))

    def wait(self, seconds):
        self.now += seconds
        self.perform(self.rules.on_tick(self.now))

    def update(self, name, base=None, value=0.5, rows=10, loss=1.0):
        base = base or self.rules.version
        payload = CODEC.encode({"w": np.full(SIZE, value, np.float32)}, b"")
        self.hear(name, Update(f"{name}{base.round}".encode(), base, rows, loss, payload))

    @property
    def mean(self):
        return float(self.rules.round.mean()["w"][0])

    def verdict(self, name):
        return self.notices[name].verdict.outcome


def test_round_closes_early_once_everyone_has_answered():
    table = Table("ab")
    table.update("a")
    assert table.commits == []
    table.update("b")
    assert table.commits == [("a", "b")]


def test_round_closes_at_its_deadline_only_with_its_quorum():
    table = Table("abc", quorum=2, deadline_s=60)
    table.update("a")
    table.wait(61)
    assert table.commits == []
    table.update("b")
    assert table.commits == [("a", "b")]


def test_first_round_waits_for_the_quorum_even_with_fewer_min_devices():
    assert Table("ab", min_devices=1, quorum=3).rules.round is None


def test_update_sent_twice_is_counted_once():
    table = Table("abc")
    for name, value in (("a", 1), ("a", 1), ("b", 0)):
        table.update(name, value=value)
    assert table.mean == 0.5


def test_update_sent_again_after_a_restart_is_not_counted_again():
    table = Table("a")
    table.update("a")
    table.restart()
    table.update("a", table.first)
    assert (len(table.commits), table.verdict("a")) == (1, "counted")


@pytest.mark.parametrize("behind", [1, 2, 3])
def test_late_update_counts_for_less_up_to_the_stated_staleness(behind):
    table = Table("ab", quorum=1, deadline_s=1, staleness=2)
    for _ in range(behind):
        table.update("a")
        table.wait(1)
    table.update("b", table.first, value=1)
    if behind > 2:
        assert table.verdict("b") == "late" and not table.rules.round.held
    else:
        assert table.mean == pytest.approx(1 / math.sqrt(1 + behind))


def test_device_that_claims_many_rows_is_capped():
    table = Table("abc")
    table.update("a", value=1, rows=10**9)
    table.update("b", value=0)
    assert table.mean == pytest.approx(4 / 5)


def test_unusable_update_is_refused_and_not_waited_for():
    table = Table("ab", quorum=1)
    table.update("a")
    table.update("b", loss=math.nan)
    assert (table.verdict("b"), table.commits) == ("refused", [("a",)])


def test_sample_changes_from_round_to_round_and_survives_a_restart():
    table, samples = Table("abcdefgh", sample=2), set()
    for _ in range(6):
        for name in sorted(table.rules.round.chosen):
            table.update(name)
        chosen = table.rules.round.chosen
        table.restart()
        assert table.rules.round.chosen == chosen and len(chosen) == 2
        samples.add(frozenset(chosen))
    assert len(samples) > 2


def test_newcomer_joins_the_open_round_and_a_leaver_is_not_waited_for():
    table = Table("ab")
    table.hear("c", Status("idle", rows=10))
    assert table.notices["c"].call.base == table.first
    table.update("a")
    table.update("c")
    table.hear("b", Status("stopped"))
    assert table.commits == [("a", "c")]


def test_full_buffer_closes_a_round_without_waiting():
    table = Table("abcd", buffer=2)
    for name in "abcd":
        table.update(name, table.first)
    assert table.commits == [("a", "b"), ("c", "d")]


def test_silent_device_shows_as_absent_within_half_an_hour():
    table = Table("a", min_devices=2)
    table.wait(1300)
    assert table.rules.roster.members["a"].state == "idle"
    table.wait(500)
    assert table.rules.roster.members["a"].state == "absent"


def test_device_catches_up_by_steps_or_a_snapshot_whichever_is_smaller():
    table = Table("a", quorum=1)
    for done in range(1, 6):
        table.update("a", value=0.1)
        way = table.hear("b", Want(table.first, done))[0].message
        assert isinstance(way, Snapshot) if done == 5 else len(way.steps) == done


def test_step_asked_for_is_the_message_that_was_broadcast_so_its_transfer_resumes():
    table = Table("a")
    update = Update(b"id", table.first, 10, 1.0, bytes(SIZE))
    broadcast = table.hear("a", update)[1].message
    asked_for = table.hear("a", Want(table.first, 1))[0].message
    assert msgspec.msgpack.encode(asked_for) == msgspec.msgpack.encode(broadcast)


def test_no_count_of_rows_that_a_device_claims_can_stop_a_commit():
    table = Table("ab", quorum=1)
    for rows in [1, 2**62] * 9:
        table.hear("b", Status("stopped", rows=rows))
    table.update("a")
    assert table.commits == [("a",)] and msgspec.msgpack.encode(table.disk.state.progress)


def test_large_fleet_is_given_longer_to_answer_before_it_is_nudged():
    table = Table([f"d{number}" for number in range(500)])
    table.wait(7)
    assert {(notice.ask, notice.backlog_s) for notice in table.notices.values()} == {(False, 5)}
    table.wait(1)
    assert all(notice.ask for notice in table.notices.values())


def test_a_nudge_does_not_repeat_a_long_request_until_it_is_known_to_be_lost():
    table = Table("abc", secure_sum=True)
    for name in "abc":
        table.rules.on_hello(name, identity_of(name).public.signing, True, 0)
        request = records.read_requests(table.notices[name].request)[0]
        reply = MaskingClient(ClientRecord.generate(request.attempt, 3), identity_of(name)).answer(
            request
        )
        table.hear(name, Answer(records.pack([reply])))
    request = table.notices["a"].request
    assert isinstance(records.read_requests(request)[0], records.AskShares)
    table.wait(5)
    assert table.notices["a"].ask and not table.notices["a"].request
    table.hear("a", Status("idle", rows=10, version=table.first))
    assert table.notices["a"].request == request


def test_one_device_of_three_that_are_enrolled_makes_no_round():
    table = Table("", min_devices=None)
    table.rules.expect(dict.fromkeys("abc", b""), 0)
    table.hear("a", Status("idle", rows=10))
    table.wait(100)
    assert table.rules.round is None and table.rules.needed == 2
    table.hear("b", Status("idle", rows=10))
    table.wait(10)
    table.hear("b", Status("stopped", serial=1))
    table.update("a")
    table.wait(700)
    assert table.commits == []
    table.hear("c", Status("idle", rows=10))
    table.update("c")
    assert table.commits == [("a", "c")]


def test_devices_that_only_serve_do_not_raise_the_quorum_even_when_they_are_away():
    table = Table("a")
    for name in "bc":
        table.hear(name, Status("idle"))
        table.hear(name, Status("stopped", serial=1))
    table.update("a")
    table.restart()
    table.update("a")
    assert table.commits == [("a",), ("a",)]
    table.hear("d", Status("idle", problem="its data cannot be read"))
    assert table.rules.needed == 2


def test_with_a_sample_the_quorum_is_over_half_of_the_sample():
    assert Table("abcdefg", sample=4).rules.needed == 3


def test_rows_that_replace_others_are_new_and_growth_is_not_counted_twice():
    table = Table("a", new_rows=5)
    table.update("a")
    table.hear("a", Status("idle", rows=12, new_rows=4))
    assert table.rules.roster.with_new_rows(5) == set()
    table.hear("a", Status("idle", rows=10, new_rows=5))
    assert table.rules.roster.with_new_rows(5) == {"a"}
