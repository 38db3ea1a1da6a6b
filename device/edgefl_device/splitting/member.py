"""A member that trains a model's ends, and calls the gateway for the rest."""

import logging
import time
from typing import TYPE_CHECKING, Any, cast

from edgefl.job import Job
from edgefl.privacy.ledger import Ledger
from edgefl.rounds.device_state import Train
from edgefl.transport.events import Events
from edgefl.transport.link import Packet
from edgefl.uplink.session import Contact, Session
from edgefl.wire import topics
from edgefl.wire.errors import Dropped
from edgefl_device.accounts import Accounts
from edgefl_device.allowance import Allowance
from edgefl_device.learner import Learner, Outcome
from edgefl_device.member import Duties, Member
from edgefl_device.splitting.line import GatewayLine
from edgefl_device.store import Store
from edgefl_models.errors import Unavailable
from edgefl_models.examples import Examples

if TYPE_CHECKING:
    from edgefl.methods.split.turn import Turns
    from edgefl_models.split.trainer import EndsTrainer

log = logging.getLogger(__name__)


class SplitMember(Member):
    def __init__(
        self,
        job: Job,
        store: Store,
        session: Session,
        events: Events,
        duties: Duties,
        allowance: Allowance,
    ) -> None:
        if duties.validation:
            log.warning("--validate is not used: its rows would have to cross to the gateway")
        plain = duties._replace(source=None, validation=None)
        super().__init__(job, store, session, events, plain, allowance)
        membership = store.membership()
        assert membership.offer
        self._line = GatewayLine(membership, topics.CALLS, job.split.patience_s, session.publish)
        session.link.subscribe(self._line.topic)
        self._learner = duties.source and SplitLearner(
            self._line,
            *(membership.invitation.device, job, self._kit, membership.offer.kit, self.method),
            *(duties.source, Accounts(store, job), events.post),
        )

    def on_contact(self, contact: Contact) -> None:
        self._line.trust(self._store.membership())
        super().on_contact(contact)

    def on_peer(self, packet: Packet) -> None:
        try:
            self._line.receive(packet.payload)
        except Dropped as dropped:
            self._session.endpoint.count_drop(topics.GATEWAY, dropped)

    def close(self) -> None:
        self._line.close()


class SplitLearner(Learner):
    def __init__(self, line: GatewayLine, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._line = line
        self._turns: Turns | None = None

    def _train(
        self, order: Train, examples: Examples, ledger: Ledger | None, outcome: Outcome
    ) -> Outcome:
        from edgefl.methods.split.turn import Turns

        job, started = self._job, time.monotonic()
        self._accounts.note_unprotected()
        trainer = cast("EndsTrainer", self._source.workshop.trainer(self._kit, self._kit_hash))
        self._turns = self._turns or Turns(job, self._method, trainer, self._name)
        outcome = outcome._replace(told_rows=len(examples))
        try:
            made = self._turns.take(self._line.call, order, examples)
        except Unavailable as why:
            log.warning("this turn is lost, and the gateway will call for another. %s", why)
            return outcome
        seen = job.train.steps * min(job.train.batch, len(examples))
        speed = round(seen / (time.monotonic() - started))
        return outcome._replace(contribution=made, examples_per_s=speed)
