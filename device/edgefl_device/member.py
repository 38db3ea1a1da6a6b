"""A device that has its package: carries out what the round's rules ask."""

import logging
import math
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.methods import make_strategy
from edgefl.rounds.device_state import (
    DeviceAction,
    DeviceState,
    Install,
    Pause,
    SaveEnding,
    SavePending,
    SaveSnapshot,
    SaveStep,
    Tell,
    Train,
)
from edgefl.rounds.joining import participant_in
from edgefl.rounds.participant import Participant
from edgefl.transport.events import Events
from edgefl.transport.link import Packet
from edgefl.uplink.session import Contact, Session
from edgefl.wire.messages import Message, Status
from edgefl_device.accounts import Accounts, has_ceiling
from edgefl_device.allowance import Allowance, Limits
from edgefl_device.installing import install
from edgefl_device.learner import DataSource, Learner, TrainingResult
from edgefl_device.status import LiveDevice
from edgefl_device.store import PACKAGE, DeviceStore
from edgefl_device.vitals import read_vitals
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import TOO_FEW_FOR_A_WINDOW, load_examples
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

log = logging.getLogger(__name__)

LOOK_AGAIN_AFTER_S = 10.0
RETRY_AFTER_ERROR_S = 60.0
PAUSE_CHECK_S = 1.0
# An error's own text may quote a cell or count rows.
WITHHELD_PROBLEM = "it cannot train; `edgefl device status` on the device says why"


class Duties(NamedTuple):
    """What the owner asks of a device.

    While it is `attended`, data that it cannot use at first ends the program, as someone is
    there to read why. With `strict`, so does any later trouble. `shares_experts` is the owner's
    consent in a pool, and `without` names hosts whose experts its own model can do without.
    """

    source: DataSource | None = None
    validation: Path | None = None
    limits: Limits = Limits()
    attended: bool = True
    strict: bool = False
    shares_experts: bool = False
    without: tuple[str, ...] = ()


class Member:
    def __init__(
        self,
        job: Job,
        store: DeviceStore,
        session: Session,
        events: Events,
        duties: Duties,
        allowance: Allowance,
    ) -> None:
        self._package, membership = ModelPackage(store.folder / PACKAGE), store.membership()
        assert membership.offer
        self.method = make_strategy(job, self._package)
        self._allowance = allowance
        self._job, self._store, self._session, self._duties = job, store, session, duties
        self.rules = self._new_rules(store.state(self.method))
        self._guards_records = job.privacy.protects_records or has_ceiling(store.database)
        if duties.validation and (self._guards_records or job.privacy.protects_devices):
            log.warning("--validate is not used: no epsilon would cover its scores")
            self._duties = duties = duties._replace(validation=None)
        if duties.validation and duties.attended:
            load_examples(self._package, duties.validation)
        self._learner = duties.source and self._new_learner(
            membership.invitation.device,
            job,
            self._package,
            membership.offer.package,
            self.method,
            duties.source,
            Accounts(store, job),
            events.post,
        )
        self._examples_per_s: int | None = None
        self._outcome: TrainingResult | None = None
        self._problem = ""
        self._pause: Pause | None = None
        self._survey_at = 0.0
        self._check_pause_at = 0.0

    def _new_rules(self, state: DeviceState) -> Participant:
        identity, has_data = self._store.membership().identity, bool(self._duties.source)
        return participant_in(self._job, self.method, state, identity, random.Random(), has_data)

    def _new_learner(self, *arguments: Any) -> Learner:
        return Learner(*arguments)

    def view(self) -> LiveDevice:
        outcome = self._outcome or TrainingResult(trained=False)
        problem = self._problem if self.rules.problem == WITHHELD_PROBLEM else self.rules.problem
        return LiveDevice(self.rules.activity, outcome.rows, dict(outcome.skipped), problem=problem)

    def on_contact(self, contact: Contact) -> None:
        now, serial, rules = time.monotonic(), self._session.first_serial, self.rules
        self._perform(
            rules.on_session(serial, now) if contact.fresh else rules.on_contact(now, serial)
        )

    def on_message(self, message: Message) -> None:
        if self.rules.state.pending:  # its verdict may come with the next call
            self._check_pause(time.monotonic())
        self._perform(self.rules.on_message(message, time.monotonic()))

    def on_peer(self, packet: Packet) -> None:
        """Only some methods have devices talk to each other."""

    def close(self) -> None:
        """The program is ending, or the job has changed."""

    def final_model(self) -> Weights:
        return self.method.served(self.rules.state.weights, self.rules.state.memory)

    def on_outcome(self, outcome: TrainingResult) -> None:
        if outcome.learner is not self._learner:
            return  # from before the job changed
        now, first = time.monotonic(), self._outcome is None and self._duties.attended
        self._examples_per_s = outcome.examples_per_s or self._examples_per_s
        self._outcome, error = outcome, outcome.error
        if error and (first or self._duties.strict or not isinstance(error, EdgeflError | OSError)):
            raise error
        in_order = outcome.rows or outcome.abstains
        problem = str(error) if error else "" if in_order else self._why_no_rows(outcome)
        if outcome.abstains and outcome.abstains != self._problem:
            log.warning("%s", outcome.abstains)
        if problem and problem != self._problem:
            log.warning("cannot train: %s", problem)
        if problem and (self._duties.strict or (first and self._has_only_bad_rows(outcome))):
            raise EdgeflError(problem)
        if problem:
            self._survey_at = now + (RETRY_AFTER_ERROR_S if error else LOOK_AGAIN_AFTER_S)
        elif self._job.round.new_rows:
            self._survey_at = now + LOOK_AGAIN_AFTER_S
        self._problem = problem or outcome.abstains
        self._report_capacity(now)
        if outcome.trained:
            self._perform(self.rules.on_trained(outcome.contribution, now))
            if outcome.contribution is None:
                self._allowance.end_round()

    def on_tick(self, now: float) -> None:
        if self._learner and now >= self._survey_at and not self.rules.done:
            self._survey_at = math.inf
            self._learner.start(None)
        if now >= self._check_pause_at:
            self._check_pause(now)
        self._perform(self.rules.on_tick(now))

    @staticmethod
    def _has_only_bad_rows(outcome: TrainingResult) -> bool:
        # A log that has just begun may have one half-written line, and no whole window.
        return sum(count for cause, count in outcome.skipped if cause != TOO_FEW_FOR_A_WINDOW) > 1

    def _why_no_rows(self, outcome: TrainingResult) -> str:
        assert self._learner
        causes = "".join(f" Left out, {cause}: {count:,}." for cause, count in outcome.skipped)
        return f"{self._learner.path} has no usable example.{causes}"

    def _check_pause(self, now: float) -> None:
        self._check_pause_at = now + PAUSE_CHECK_S
        pause = self._allowance.pause(self._session.sent_bytes, self._session.sent_packets, now)
        if pause != self._pause:
            log.info("%s", f"paused: {pause.reason}" if pause else "no longer paused")
            self._pause = pause
            self._allowance.save()
            self._report_capacity(now)

    def _report_capacity(self, now: float) -> None:
        outcome, problem = self._outcome or TrainingResult(trained=False), self._problem
        if problem and self._job.privacy.protects_records:
            problem = outcome.abstains or WITHHELD_PROBLEM
        self._perform(self.rules.on_capacity(outcome.told_rows, problem, self._pause, now))

    def _perform(self, actions: list[DeviceAction]) -> None:
        for action in actions:
            match action:
                case Tell(Status() as status):
                    vitals = read_vitals(bool(self._duties.validation), self._examples_per_s)
                    if self._guards_records:  # both depend on the records
                        vitals = replace(vitals, examples_per_s=None, memory_mb=None)
                    self._session.send(replace(status, vitals=vitals))
                case Tell(message):
                    self._session.send(message)
                case SaveStep(step, weights):
                    self._store.save_step(step, weights)
                case SaveSnapshot(version, weights):
                    log.info("took a snapshot of round %d", version.round)
                    self._store.save_snapshot(version, weights)
                case SavePending(pending, memory):
                    self._store.save_pending(pending, memory)
                    if pending is None:
                        self._allowance.end_round()
                case Train():
                    assert self._learner
                    log.info("training for round %d", action.call.base.round + 1)
                    self._allowance.begin_round()
                    self._learner.start(action)
                case SaveEnding(ending):
                    self._store.save_ending(ending)
                case Install():
                    store, validation = self._store, self._duties.validation
                    outcome = install(
                        action, store, self._package, validation, personal=self.method.personal
                    )
                    self.rules.on_installed(outcome, store.bundled(), time.monotonic())
