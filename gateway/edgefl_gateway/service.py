"""The gateway's loop: feeds events to the rules, and carries out what they ask."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing

from edgefl.methods import make_method
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.gateway_state import BuildRelease, Commit, GatewayAction, Opened, Reject, Send
from edgefl.storage.live import LiveFile
from edgefl.transport.address import parse_address
from edgefl.transport.endpoint import Endpoint
from edgefl.transport.events import TICK_S, Events
from edgefl.transport.link import Connected, Link, Packet
from edgefl.transport.spool import Spool
from edgefl.transport.transfers import Inbox, Outbox
from edgefl.wire import topics
from edgefl.wire.gateway_channel import GatewayChannel
from edgefl.wire.messages import Fetch, Hello, Knock, Release
from edgefl_gateway.founding import most_update_bytes
from edgefl_gateway.ledger import Ledger
from edgefl_gateway.offering import Offering
from edgefl_gateway.releases import Proving, Scored, Scorer
from edgefl_gateway.status import live_view
from edgefl_gateway.store import KIT, KIT_ARCHIVE, SCRATCH, SPOOL, RoundRecord, Store
from edgefl_models.kit import Kit

log = logging.getLogger(__name__)

# How long a finished gateway waits for a silent device to take the last release.
LINGER_S = 30.0
SCORES_PER_JOB = 15


class Service:
    def __init__(self, store: Store, announce: Callable[[RoundRecord], None]) -> None:
        store.database.check()
        setup, folder = store.setup(), store.folder
        kit = Kit(folder / KIT)
        method = make_method(setup.job, kit)
        self.rules = Coordinator(
            setup.job, method, store.state(), store.release(), store, self._now(), random.Random()
        )
        enrolled = [name for name, known in store.registrations().items() if known.keys]
        self.rules.roster.expect(enrolled, self._now())
        self._released_at = self._now()
        self._store, self._setup, self._personal = store, setup, method.personal
        self._events = Events()
        self._offering = Offering(setup, folder / KIT_ARCHIVE)
        self._ledger = Ledger(store.records(), self.rules.version.round, announce)
        self._live = LiveFile(folder)
        self._proving = Proving(kit, folder / SCRATCH)
        self._scorer = None
        if setup.validation and not method.personal:
            self._scorer = Scorer(self._proving, folder / setup.validation, self._events.post)
        self._channel = GatewayChannel(setup.fleet, setup.identity, setup.certificate, store)
        self._link = Link(
            parse_address(setup.broker, setup.authority),
            f"{setup.fleet}_gateway",
            self._channel.subscriptions,
            self._events.post,
        )
        self._endpoint = Endpoint(
            self._channel,
            Outbox(setup.identity.chunking),
            Inbox(Spool(folder / SPOOL), most_update_bytes(method.shapes)),
            self._publish,
            lambda device: self.rules.on_progress(device, self._now()),
        )

    _now = staticmethod(time.monotonic)

    def run(self, stop: threading.Event, until_done: bool) -> None:
        next_tick = 0.0
        with self._link, closing(self._events):
            while not (stop.is_set() or (until_done and self._is_delivered())):
                self._handle(self._events.next())
                if (now := self._now()) >= next_tick:
                    next_tick = now + TICK_S
                    self._perform(self.rules.on_tick(now))
                if self._live.is_due(now):
                    self._show()
            if self._scorer:
                self._scorer.finish()
            while not self._events.is_empty():
                if isinstance(event := self._events.next(), Scored):
                    self._handle(event)
        self._store.save_records(self._ledger.take_unsaved(stopping=True))
        self._show()

    def _is_delivered(self) -> bool:
        return self.rules.finished and not any(
            self._now() - max(member.heard_at, self._released_at) < LINGER_S
            for member in self.rules.roster.members.values()
            if self.rules.lacks_release(member) and not (member.has_left or member.absent)
        )

    def _show(self) -> None:
        view = live_view(self.rules, self._endpoint.dropped, self._link.problem)
        self._live.show(view, self._now())

    def _handle(self, event: object) -> None:
        match event:
            case Packet(topic, payload):
                self._receive(topics.sender_of(topic), payload)
            case Connected():
                self._endpoint.send(topics.EVERYONE, Knock())
            case Scored(number, score):
                log.info("round %d: validation %s %.4f", number, score.metric, score.value)
                self._ledger.score(number, score.value)
                if self.rules.version.round >= self._setup.job.rounds:
                    self._store.save_records(self._ledger.take_unsaved())

    def _receive(self, device: str, packet: bytes) -> None:
        self._ledger.count(up=len(packet))
        message = self._endpoint.receive(device, packet)
        if isinstance(message, Hello):
            log.info("%s says hello", device)
            self.rules.on_hello(device, self._offering.suits(message), self._now())
            welcome = self._channel.welcome(device, message, self._offering.offer)
            self._endpoint.send(device, welcome)
        elif isinstance(message, Fetch):
            self.rules.on_progress(device, self._now())
            self._endpoint.send(device, self._offering.piece(message))
        elif message is not None:
            self._perform(self.rules.on_message(device, message, self._now()))

    def _publish(self, recipient: str, packet: bytes) -> None:
        if self._link.publish(self._channel.topic_to(recipient), packet):
            copies = len(self.rules.roster.members) if recipient == topics.EVERYONE else 1
            self._ledger.count(down=copies * len(packet))

    def _perform(self, actions: list[GatewayAction]) -> None:
        for action in actions:
            match action:
                case Send(recipient, message):
                    self._endpoint.send(recipient, message)
                case Commit():
                    self._commit(action)
                case BuildRelease():
                    self._release(action)
                case Opened(number):
                    self._ledger.open(number)
                case Reject(sender, why):
                    self._endpoint.count_drop(sender, why)

    def _commit(self, commit: Commit) -> None:
        self._ledger.close(commit)
        self._store.commit(commit.state, commit.step, self._ledger.take_unsaved())
        number, rounds = commit.step.version.round, self._setup.job.rounds
        log.info(
            "round %d of %d: %d updates, loss %.4f",
            number,
            rounds,
            len(commit.devices),
            commit.loss,
        )
        if self._scorer and (number % -(-rounds // SCORES_PER_JOB) == 0 or number == rounds):
            self._scorer.submit(number, commit.state.weights, always=number == rounds)

    def _release(self, order: BuildRelease) -> None:
        probe = () if self._personal else self._proving.probe(order.weights)
        release = Release(order.number, order.version, self._setup.kit, probe, order.final)
        signed = self._setup.identity.signed("release", release)
        self._store.release_checkpoint(signed)
        self._released_at = self._now()
        log.info("release %d holds round %d", order.number, order.version.round)
        self._perform(self.rules.on_release(signed, self._now()))
