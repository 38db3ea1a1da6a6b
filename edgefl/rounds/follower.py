"""Keeps a device's weights equal to the gateway's, and picks out those to serve."""

import safetensors.numpy

from edgefl.codecs import PayloadError
from edgefl.rounds.device_state import DeviceAction, DeviceState, Install, SaveSnapshot, SaveStep
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Signed
from edgefl.wire.messages import Release, Snapshot, Steps, Version, Want, read_release
from edgefl_models.weights import Weights, weights_sha256


class Follower:
    """A device's copy of the shared weights. Once `diverged`, only a snapshot can repair it."""

    def __init__(self, strategy: Strategy, state: DeviceState) -> None:
        self.latest = state.version
        self.diverged = False
        self._strategy = strategy
        self._state = state
        self._handed_over = state.release.number
        self._wanted: tuple[Release, Signed, bool] | None = None

    def want(self) -> Want | None:
        version = self._state.version
        self._forget_overtaken_offer()
        if self._wanted:
            target = self._wanted[0].version.round
            return Want(version if version.round < target and not self.diverged else None, target)
        if self.diverged or version.round < self.latest.round:
            return Want(None if self.diverged else version, self.latest.round)
        return None

    def learn(self, latest: Version, fresh: bool) -> None:
        """Only a `fresh` word, newer than the device's weights, can show that they are wrong."""
        version = self._state.version
        if fresh or latest.round > self.latest.round:
            self.latest = latest
        if fresh and latest != version and latest.round <= version.round:
            self.diverged = True

    def forget_offer(self, *, only_trial: bool) -> None:
        if self._wanted and (self._wanted[2] or not only_trial):
            self._wanted = None

    def take_again(self) -> None:
        """After the device has lost a release that was handed over."""
        self._handed_over = self._state.release.number

    def offer(self, signed: Signed | None, on_trial: bool = False) -> list[DeviceAction]:
        if signed:
            release = read_release(signed)
            if release.number > (self._wanted[0].number if self._wanted else self._handed_over):
                self._wanted = release, signed, on_trial
        self._forget_overtaken_offer()
        if self._wanted and self._wanted[0].version in self._state.bundled:
            return [self._hand_over(None)]
        return [] if self.diverged else self._install(self._state.version, self._state.weights)

    def on_steps(self, message: Steps) -> list[DeviceAction]:
        state, actions = self._state, self.offer(message.release)
        for step in message.steps:
            self.learn(step.version, fresh=False)
            if self.diverged or step.version.round != state.version.round + 1:
                continue
            try:
                weights = self._strategy.apply(state.weights, step.payload)
            except PayloadError:
                weights = {}
            if weights_sha256(weights) != step.version.sha256:
                self.diverged = True
                continue
            state.version, state.weights = step.version, weights
            actions += [SaveStep(step, weights), *self._install(step.version, weights)]
        return actions

    def on_snapshot(self, snapshot: Snapshot) -> list[DeviceAction]:
        state, version = self._state, snapshot.version
        try:
            weights = safetensors.numpy.load(snapshot.tensors)
        except safetensors.SafetensorError:
            return []
        if not self._strategy.fits(weights) or weights_sha256(weights) != version.sha256:
            return []
        actions: list[DeviceAction] = []
        if self.diverged or version.round > state.version.round:
            self.learn(version, fresh=False)
            state.version, state.weights, self.diverged = version, weights, False
            actions.append(SaveSnapshot(version, weights))
        return actions + self._install(version, weights)

    def _forget_overtaken_offer(self) -> None:
        """An earlier job's release can take its place, and comes by another way."""
        if self._wanted and self._wanted[0].number <= self._state.release.number:
            self._wanted = None

    def _install(self, version: Version, weights: Weights) -> list[DeviceAction]:
        self._forget_overtaken_offer()
        if self._wanted is None or self._wanted[0].version != version:
            return []
        if weights_sha256(weights) != version.sha256:
            self.diverged = True
            return []
        return [self._hand_over(weights)]

    def _hand_over(self, shared: Weights | None) -> Install:
        assert self._wanted
        (release, signed, on_trial), self._wanted = self._wanted, None
        self._handed_over = release.number
        model = None if shared is None else self._strategy.served(shared, self._state.memory)
        return Install(signed, model, on_trial, shared)
