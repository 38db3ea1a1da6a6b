"""A device in a rehearsal, down to the greeting of its session."""

import itertools
import math
from dataclasses import replace

import msgspec
from msgspec import structs

from edgefl.harness.rehearsal.promise import require
from edgefl.harness.rehearsal.schedule import Board
from edgefl.harness.rehearsal.toy import STRATEGY, identity_of, train
from edgefl.harness.rehearsal.world import InFlight, Party
from edgefl.privacy.secure_aggregation.records import Reveal, read_replies
from edgefl.rounds.backoff import Backoff
from edgefl.rounds.device_state import (
    DeviceAction,
    DeviceState,
    Install,
    LastRelease,
    Pause,
    SaveEnding,
    SaveMasks,
    SavePending,
    SaveSnapshot,
    SaveStep,
    Tell,
    Train,
)
from edgefl.rounds.joining import participant_in
from edgefl.rounds.masked_participant import SavedMasks
from edgefl.rounds.participant import FIRST_ASK_S, LAST_ASK_S
from edgefl.wire.messages import Answer, Hello, Knock, Message, Version, Welcome, read_release
from edgefl_models.weights import Weights


class RehearsedDevice(Party):
    """A simulated device: the real participant, with its store in memory."""

    def __init__(self, board: Board, gateway: Party) -> None:
        super().__init__(board.name, gateway.world, gateway.promise)
        self.board = board
        self._first = self.promise.versions[0], STRATEGY.first_weights()
        self.disk = DeviceState(*self._first, {}, None, LastRelease())
        self._gateway = gateway
        self._hellos = itertools.count()
        self._bundles: dict[Version, Weights] = {}
        self._garbles_next = False
        self._garbled: set[bytes] = set()

    def leave(self, down_s: float) -> None:
        if self.running:
            self._send(self.rules.farewell())
            self.kill(down_s)

    def pause(self, for_s: float) -> None:
        self._attempt(self._set_pause, Pause("a while", frozen=self.world.random.random() < 0.5))
        self.world.after(for_s, self._attempt, self._set_pause, None)

    def corrupt_weights(self, _: float) -> None:
        if self.running:
            self.rules.state.weights = {"w": self.rules.state.weights["w"] + 0.25}

    def lose_weights(self, down_s: float) -> None:
        """As when the store finds its checkpoint damaged."""
        self.kill(down_s)
        self.disk.version, self.disk.weights = self._first
        self.disk.ending = None

    def lose_bundle(self, down_s: float) -> None:
        """As when the store finds the served bundle damaged."""
        self.kill(down_s)
        self.disk.release, self.disk.ending = LastRelease(), None

    def garble_update(self, _: float) -> None:
        self._garbles_next = True

    def _boot(self) -> None:
        self._greeting = Backoff(FIRST_ASK_S, LAST_ASK_S, self.world.random)
        self._greeted_at = -FIRST_ASK_S
        self._challenges: set[bytes] = set()
        self._needs_hello = True
        self._incarnation = self._floor = self._sequence = 0
        self._join()

    def _join(self) -> None:
        job, strategy, identity = self.promise.job, self.promise.strategy, identity_of(self.name)
        self.rules = participant_in(job, strategy, replace(self.disk), identity, self.world.random)
        self.world.after(self.world.random.random(), self._attempt, self._set_pause, None)

    def _set_pause(self, pause: Pause | None) -> None:
        self._note("is paused" if pause else "can train")
        self._perform(self.rules.on_capacity(self.board.rows, "", pause, self.world.now))

    def _on_connected(self) -> None:
        if self._needs_hello:
            self._greeting.restart(self.world.now, after_s=0)
        else:
            self._perform(self.rules.on_contact(self.world.now))

    def _on_tick(self) -> None:
        now = self.world.now
        self._greeting.run_while(self._needs_hello, now)
        if self._greeting.fires(now):
            self._greeted_at, challenge = now, f"{self.name} {next(self._hellos)}".encode()
            self._challenges.add(challenge)
            self._send(Hello(challenge, (), (), ""))
        self._perform(self.rules.on_tick(now))

    def _on_packet(self, packet: InFlight) -> None:
        message = packet.message
        if isinstance(message, Welcome):
            if message.challenge in self._challenges:
                self._on_welcome(packet, message)
        elif packet.incarnation != self._incarnation:
            self._needs_hello = True
            self._greeting.hasten(self._greeted_at + FIRST_ASK_S / 2)
        elif packet.sequence > self._floor:
            self._on_message(message)

    def _on_message(self, message: Message) -> None:
        rules, now, knock = self.rules, self.world.now, isinstance(message, Knock)
        self._perform(rules.on_contact(now) if knock else rules.on_message(message, now))

    def _on_welcome(self, packet: InFlight, welcome: Welcome) -> None:
        self._challenges.clear()
        self._needs_hello = False
        if self._incarnation == packet.incarnation:
            self._on_connected()
            return
        self._incarnation, self._floor = packet.incarnation, packet.sequence
        self._sequence = welcome.next_sequence
        self._perform(self.rules.on_session(welcome.next_sequence, self.world.now))

    def _send(self, message: Message) -> None:
        if self.connected and (self._incarnation or isinstance(message, Hello)):
            packet = InFlight(self.name, self._incarnation, self._sequence, message)
            self._sequence += 1
            self.world.carry(packet, self._gateway.receive)

    def _perform(self, actions: list[DeviceAction]) -> None:
        for action in actions:
            self.world.maybe_crash()
            match action:
                case Tell(message):
                    self._watch_reveals(message)
                    self._send(message)
                case SaveStep(step, weights):
                    self._save_weights(step.version, weights)
                case SaveSnapshot(version, weights):
                    self._save_weights(version, weights)
                case SavePending():
                    self._save_pending(action)
                case SaveMasks(masks):
                    self.disk.masks = masks
                case Train():
                    training_s = self.board.training_s
                    self.world.after(training_s, self._attempt, self._trained, action, self.life)
                case SaveEnding(ending):
                    self.disk.ending = ending
                case Install():
                    self._install(action)

    def _watch_reveals(self, message: Message) -> None:
        replies = read_replies(message.content) if isinstance(message, Answer) else ()
        for reveal in (reply for reply in replies if isinstance(reply, Reveal)):
            saved = msgspec.msgpack.decode(self.disk.masks, type=SavedMasks).current
            agreed = saved.ask_consent if saved and saved.attempt == reveal.attempt else None
            require(agreed is not None, "shares were given up before the consent was on disk")
            assert agreed
            self.promise.on_revealed(reveal.attempt, agreed.survivors)

    def _fails(self, order: Install) -> bool:
        return order.on_trial and self.world.random.random() < self.world.storm.bad_releases

    def _install(self, order: Install) -> None:
        release, disk = read_release(order.release), self.disk
        fails = self._fails(order)
        disk.release = LastRelease(release.number, "made up" if fails else "")
        if not fails:
            model = self._bundles.setdefault(release.version, order.model or {})
            self.promise.on_served(self.name, order.release, model, order.on_trial)
            disk.bundled = (release.version, *(v for v in disk.bundled if v != release.version))[:2]
        self.rules.on_installed(disk.release, disk.bundled, self.world.now)

    def _save_weights(self, version: Version, weights: Weights) -> None:
        self.promise.on_weights_saved(version, weights)
        self.disk.version, self.disk.weights = version, weights

    def _save_pending(self, save: SavePending) -> None:
        if resolved := self.disk.pending:
            taken_back = save.pending is None and bool(save.memory)
            sound = resolved.id not in self._garbled
            self.promise.on_update_resolved(self.name, resolved, taken_back, sound)
        if save.pending:
            self.promise.on_update_saved(self.name, save.pending, self._plain, self._weight)
            self.promise.on_offered(self.name, self._model)
            self.disk.masked = max(self.disk.masked, save.pending.base.round)
        self.disk.pending, self.disk.masks = save.pending, save.masks or self.disk.masks
        self.disk.memory = self.disk.memory if save.memory is None else save.memory

    def _trained(self, order: Train, life: int) -> None:
        if life != self.life:
            return
        draws = self.world.random.random() if order.fresh_draws else order.call.base.round
        self._model = train(order.weights, self.name, draws)
        done = order.contribution(self.promise.strategy, self._model, self.board.rows, loss=1.0)
        if self._garbles_next and not self.promise.job.privacy.secure_sum:
            self._garbles_next, name = False, b"garbled %d" % len(self._garbled)
            self._garbled.add(name)
            done = done._replace(update=structs.replace(done.update, id=name, loss=math.nan))
        self._plain, self._weight = done.update, order.call.weight
        self._perform(self.rules.on_trained(done, self.world.now))
