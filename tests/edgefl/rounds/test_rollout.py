from random import Random

import pytest

from edgefl.harness.rehearsal.gateway import unsigned
from edgefl.job import Job
from edgefl.rounds.gate import worsening
from edgefl.rounds.gateway_state import Candidate, Releases
from edgefl.rounds.rollout import Rollout
from edgefl.rounds.roster import Roster
from edgefl.wire.messages import Status, Trial, Version, Vitals
from edgefl_models.scores import Score

NAMES = "abcdefgh"


class Stage:
    """Eight devices, of which "c" and "f" hold examples out. Round 10 is released already."""

    def __init__(self):
        self.rollout, self.roster = (
            Rollout(Job(), Releases(), unsigned, 0),
            Roster({}, 0, Random(0)),
        )
        for name in NAMES:
            self.report(name)
        self.propose(10, 0.9)
        self.answer()

    def report(self, name, **fields):
        self.roster.hear(name, 0).status = Status(
            "idle", vitals=Vitals(validates=name in "cf"), **fields
        )

    def advance(self, now=0):
        return self.rollout.advance(self.version, {}, self.roster, now)

    def propose(self, round_number, accuracy, fault=""):
        self.version = Version(round_number, bytes([round_number]) * 32)
        self.advance()
        self.rollout.on_candidate(Candidate((), Score("accuracy", accuracy, True), fault), 0)
        if self.rollout.trial:
            self.advance()

    def answer(self, **fields):
        for name in self.rollout.canaries:
            self.report(name, release=self.rollout.trial.number, **fields)
        self.advance()

    def offered(self):
        return {name: self.rollout.offer_to(name)[0] for name in NAMES}


def test_a_release_goes_to_a_few_devices_with_held_out_rows_first_and_then_to_all():
    stage = Stage()
    stage.propose(20, 0.89)
    on_trial = {name for name, number in stage.offered().items() if number == 2}
    assert len(on_trial) == 3 and {"c", "f"} < on_trial
    stage.answer(trial=Trial(0.01, 100))
    assert set(stage.offered().values()) == {2}


@pytest.mark.parametrize(
    ("accuracy", "fault"), [(0.87, ""), (float("nan"), ""), (0.95, "its outputs are not numbers")]
)
def test_a_worse_or_broken_model_is_offered_to_nobody(accuracy, fault):
    stage = Stage()
    stage.propose(20, accuracy, fault)
    assert set(stage.offered().values()) == {1}
    assert stage.rollout.releases.refusal and not stage.rollout.is_due(20)


@pytest.mark.parametrize("report", [{"release_refused": True}, {"trial": Trial(0.1, 100)}])
def test_a_failed_trial_puts_the_older_weights_back_under_a_new_number(report):
    stage = Stage()
    stage.propose(20, 0.95)
    stage.answer(**report)
    assert set(stage.offered().values()) == {3}
    assert (stage.rollout.current.version.round, stage.rollout.releases.score) == (10, 0.9)


def test_one_broken_board_of_three_cannot_hold_the_fleet_back():
    stage = Stage()
    stage.propose(20, 0.95)
    for name in stage.rollout.canaries:
        stage.report(name, release=2, release_refused=name == "c")
    stage.advance()
    assert stage.rollout.current.version.round == 20


def test_no_release_goes_out_untried_however_long_its_devices_are_silent():
    stage = Stage()
    stage.propose(20, 0.95)
    assert stage.advance(now=601) == [] and len(stage.rollout.canaries) == 4
    stage.report("c", release=2)
    stage.advance(now=1300)
    assert stage.rollout.current.number == 2


def test_worse_means_higher_for_a_loss():
    assert worsening(4.0, 5.0, higher_is_better=False) == pytest.approx(0.2)
    assert worsening(0.0, 0.0, higher_is_better=True) == 0


def test_a_trial_is_finished_before_an_extended_job_goes_on():
    stage = Stage()
    stage.propose(33, 0.95)
    assert Rollout(Job(rounds=40), stage.rollout.releases, unsigned, 0).is_due(33)
