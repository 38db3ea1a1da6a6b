"""A member that trains a model's ends, and calls the gateway for the rest."""

import logging
from typing import Any

from edgefl.job import Job
from edgefl.methods.split.gateway_client import GatewayClient
from edgefl.transport.events import Events
from edgefl.transport.link import Packet
from edgefl.uplink.session import Contact, Session
from edgefl.wire import topics
from edgefl.wire.errors import Dropped
from edgefl_device.allowance import Allowance
from edgefl_device.member import Duties, Member
from edgefl_device.splitting.learner import SplitLearner
from edgefl_device.store import DeviceStore

log = logging.getLogger(__name__)


class SplitMember(Member):
    def __init__(
        self,
        job: Job,
        store: DeviceStore,
        session: Session,
        events: Events,
        duties: Duties,
        allowance: Allowance,
    ) -> None:
        if duties.validation:
            log.warning("--validate is not used: its rows would have to cross to the gateway")
        membership, patience_s = store.membership(), job.split.patience_s
        self._line = GatewayClient(membership, topics.CALLS, patience_s, session.publish)
        session.link.subscribe(self._line.topic)
        super().__init__(job, store, session, events, duties._replace(validation=None), allowance)

    def _new_learner(self, *arguments: Any) -> SplitLearner:
        return SplitLearner(self._line, *arguments)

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
