"""The gateway's loop: feeds events to the rules, and carries out what they ask."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from edgefl.methods import make_strategy
from edgefl.methods.split.call_server import CallServer
from edgefl.regions.coordinator import RegionalCoordinator
from edgefl.rounds.gateway_state import (
    Candidate,
    Commit,
    Evaluate,
    GatewayAction,
    Keep,
    Opened,
    PeerTraffic,
    Reject,
    SaveDeal,
    SaveReleases,
    SaveStanding,
    Send,
    SkipTo,
    TellRoot,
    WorkOut,
)
from edgefl.storage.live import LiveFile
from edgefl.storage.lock import locked, taking_turn
from edgefl.transport.events import TICK_S, Events
from edgefl.transport.link import Connected, Packet
from edgefl.watchdog import Watchdog
from edgefl.wire import topics
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Knock
from edgefl_gateway.builder import Builder, WorkedOut
from edgefl_gateway.deals import save_deal
from edgefl_gateway.evaluator import Evaluated, Evaluator
from edgefl_gateway.jobs import max_update_bytes
from edgefl_gateway.leading import rules_for
from edgefl_gateway.live_view import live_view
from edgefl_gateway.records import RoundRecord
from edgefl_gateway.region.adoption import adopt_offer
from edgefl_gateway.region.follower import RootFollower
from edgefl_gateway.region.home import RootHome, is_region
from edgefl_gateway.region.uplink import RootConnected, RootPacket
from edgefl_gateway.releases import save_releases
from edgefl_gateway.round_log import RoundLog
from edgefl_gateway.router import Router
from edgefl_gateway.splitting.copying import copies_for
from edgefl_gateway.store import SCRATCH, GatewayStore

log = logging.getLogger(__name__)

# How long a finished gateway waits for a silent device to take the last release.
LINGER_S = 30.0
SCORES_PER_JOB = 15

Announce = Callable[[RoundRecord], None]


def run_gateway(folder: Path, stop: threading.Event, until_done: bool, announce: Announce) -> None:
    """After a command has changed the folder, the service starts afresh, with a new fleet key."""
    watchdog = Watchdog()
    with locked(folder):
        while not stop.is_set():
            with taking_turn(folder) as is_wanted:
                store = GatewayStore(folder)
                with closing(store.database):
                    if is_region(store):
                        adopt_offer(RootHome(store))
                    service = Service(store, announce)
                    watchdog.ready()
                    with service:
                        while not (stop.is_set() or is_wanted() or service.has_new_job):
                            watchdog.beat()
                            service.turn()
                            if until_done and service.is_delivered():
                                return


class Service:
    def __init__(self, store: GatewayStore, announce: Announce) -> None:
        store.database.check()
        assignment, package, now = store.assignment(), store.package(), time.monotonic()
        self._store, self._job, self._events = store, assignment.job, Events()
        self._method = make_strategy(self._job, package)
        copies = copies_for(store) if self._job.splits_model else None
        self._rules = rules = rules_for(store, self._method, copies, now)
        self._root: RootFollower | None = None
        if isinstance(rules, RegionalCoordinator):
            self._root = RootFollower(store, rules, self._events)
        self._rules.expect(store.enrolled(), now)
        self._ledger = RoundLog(store.records(), self._rules.version.round, announce)
        self._live = LiveFile(store.folder)
        max_bytes = max_update_bytes(self._method.common(self._method.shapes))
        self._router = Router(store, self._rules, self._ledger, self._events, max_bytes)
        validation = store.job_folder() / assignment.validation if assignment.validation else None
        self._evaluator = Evaluator(package, validation, store.folder / SCRATCH, self._events.post)
        self._builder = Builder(self._events.post)
        self._desk = CallServer(store, copies, self._router.link.publish) if copies else None
        self._settled_at, self._next_tick = now, 0.0

    @property
    def has_new_job(self) -> bool:
        return self._root is not None and self._root.line.has_new_job

    def __enter__(self) -> None:
        self._router.link.__enter__()
        if self._root:
            self._root.start()

    def __exit__(self, error: object, *_: object) -> None:
        self._events.close()
        if self._root:
            self._root.stop()
        self._router.link.__exit__()
        if self._desk:
            self._desk.close()
        self._evaluator.close()
        self._builder.close()
        if error is None:
            self._store.save_records(self._ledger.take_unsaved(stopping=True))
            self._show(time.monotonic())

    def turn(self) -> None:
        event = self._events.next()
        if self._desk:
            self._ledger.count(down=self._desk.take_sent_bytes())
        match event:
            case RootPacket() | RootConnected() if self._root:
                self._perform(self._root.handle(event))
            case Packet() as packet if self._desk and topics.is_call(packet.topic):
                self._on_call(self._desk, packet)
            case Packet() as packet:
                if received := self._router.receive(packet):
                    self._perform(self._rules.on_message(*received, time.monotonic()))
            case Connected():
                self._router.endpoint.send(topics.EVERYONE, Knock())
            case Evaluated() as evaluated:
                self._on_evaluated(evaluated)
            case WorkedOut(Exception() as error):
                raise error
            case WorkedOut(bytes() as payload):
                self._perform(self._rules.on_worked_out(payload, time.monotonic()))
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_S
            self._perform(self._rules.on_tick(now))
            if self._desk:
                self._desk.on_tick(now)
            if self._root:
                self._root.line.on_tick(now)
        if self._live.is_due(now):
            self._show(now)

    def is_delivered(self) -> bool:
        return self._rules.finished and not any(
            time.monotonic() - max(member.heard_at, self._settled_at) < LINGER_S
            for name, member in self._rules.roster.members.items()
            if self._rules.lags(name) and not (member.has_left or member.absent)
        )

    def _show(self, now: float) -> None:
        view = live_view(self._rules, self._router)
        if self._root:
            view = replace(view, problem=view.problem or self._root.line.problem)
        self._live.show(view, now)

    def _on_call(self, desk: CallServer, packet: Packet) -> None:
        device = topics.sender_of(packet.topic)
        try:
            desk.receive(packet)
        except Dropped as why:
            self._router.endpoint.count_drop(device, why)
            return
        if topics.lane_of(packet.topic) == topics.CALLS:  # a prediction is no part of a round
            self._ledger.count(up=len(packet.payload))
            self._rules.on_progress(device, time.monotonic())

    def _on_evaluated(self, evaluated: Evaluated) -> None:
        if isinstance(evaluated.result, Exception):
            raise evaluated.result
        if score := evaluated.result.score:
            log.info("round %d: validation %s %.4f", evaluated.round, score.metric, score.value)
            self._ledger.score(evaluated.round, score)
        if evaluated.for_release:
            self._store.save_records(self._ledger.take_unsaved())
            self._perform(self._rules.on_candidate(evaluated.result, time.monotonic()))

    def _perform(self, actions: list[GatewayAction]) -> None:
        for action in actions:
            match action:
                case Send(recipient, message):
                    self._router.endpoint.send(recipient, message)
                case Commit():
                    self._commit(action)
                case Keep(state, device):
                    self._store.keep_upload(state, device)
                    self._store.prune()
                    log.info("%s has uploaded its expert", device)
                case WorkOut():
                    self._builder.start(action)
                case Evaluate(version, _) if self._method.personal:
                    self._events.post(Evaluated(version.round, True, Candidate()))
                case Evaluate(version, weights):
                    model = self._method.served(weights, {})
                    self._evaluator.submit(version.round, model, for_release=True)
                case SaveReleases():
                    save_releases(self._store, action)
                    self._settled_at = time.monotonic()
                    if self._desk:
                        self._desk.engines.follow()
                case SaveDeal(deal):
                    save_deal(self._store, deal)
                case PeerTraffic(moved_bytes):  # one device sent each byte, and one received it
                    self._ledger.count(up=moved_bytes, down=moved_bytes)
                case Opened(number):
                    self._ledger.open(number)
                case TellRoot() | SaveStanding() | SkipTo() if self._root:
                    self._root.perform(action)
                case Reject(sender, why):
                    self._router.endpoint.count_drop(sender, why)
        if any(isinstance(action, Commit) for action in actions):
            # The step went out after the commit, and it is most of the round's bytes down.
            self._store.save_records(self._ledger.recent(self._rules.version.round))

    def _commit(self, commit: Commit) -> None:
        store, number = self._store, commit.step.version.round
        rounds = max(self._job.rounds, number * self._job.uploads_once)
        self._ledger.close(commit)
        with store.database.transaction():
            store.commit(commit.state, commit.step, self._ledger.take_unsaved())
            weights = commit.step.version.sha256[:8].hex()
            store.audit.append("round", round=number, weights=weights, devices=commit.devices)
        store.prune()
        loss = "" if commit.loss is None else f", loss {commit.loss:.4f}"
        log.info("round %d of %d: %d updates%s", number, rounds, len(commit.devices), loss)
        evaluated_anyway = self._rules.rollout.is_due(number) or self._method.personal
        if number % -(-rounds // SCORES_PER_JOB) == 0 and not evaluated_anyway:
            self._evaluator.submit(number, commit.state.weights, for_release=False)
