"""A device that goes from job to job, and whose release outlives each of them."""

from msgspec.structs import replace

from edgefl.harness.rehearsal.device import RehearsedDevice
from edgefl.harness.rehearsal.operations.gateway import Model, OperatedGateway, Retracted
from edgefl.harness.rehearsal.schedule import Board
from edgefl.harness.rehearsal.world import InFlight
from edgefl.rounds import serving
from edgefl.rounds.device_state import Install, LastRelease, Pause
from edgefl.wire.messages import (
    CarriedOver,
    Hello,
    Message,
    Notice,
    Offer,
    Release,
    Status,
    Welcome,
    read_release,
)

MAX_DOWNLOAD_S = 20.0


class OperatedDevice(RehearsedDevice):
    """A rehearsal's device that keeps track of what it serves."""

    _gateway: OperatedGateway

    def __init__(self, board: Board, gateway: OperatedGateway) -> None:
        super().__init__(board, gateway)
        self.offer: Offer | None = None
        self.served: Release | None = None
        self.damaged = False
        self.retracted = Retracted()
        self.fetching: tuple[CarriedOver, float] | None = None
        self._frozen = False

    @property
    def serves(self) -> int:
        return self.served.number if self.served else 0

    def lose_bundle(self, down_s: float) -> None:
        super().lose_bundle(down_s)
        self.damaged, self.disk.bundled = self.served is not None, ()

    def _boot(self) -> None:
        super()._boot()
        self.fetching, self._frozen = None, False

    def _set_pause(self, pause: Pause | None) -> None:
        self._frozen = bool(pause and pause.frozen)
        super()._set_pause(pause)

    def _send(self, message: Message) -> None:
        if isinstance(message, Hello):
            era = self.offer.era if self.offer else b"none"
            recollection = self.retracted, era, self.disk.release.number
            self._gateway.recollections[message.challenge] = recollection
        super()._send(
            replace(message, serves=self.serves) if isinstance(message, Status) else message
        )

    def _on_welcome(self, packet: InFlight, welcome: Welcome) -> None:
        self.retracted = self._gateway.told[welcome.challenge]
        if self._incarnation != packet.incarnation:
            self.fetching = None
        if welcome.offer != self.offer:
            self._adopt(welcome.offer)
        super()._on_welcome(packet, welcome)

    def _adopt(self, offer: Offer) -> None:
        known, disk = self.offer or offer, self.disk
        self.offer, self.promise = offer, self._gateway.promises[offer]
        disk.ending, disk.pending, disk.memory, disk.masks = None, None, {}, b""
        if known.era != offer.era:
            disk.release = LastRelease()
        if (known.number, known.package) != (offer.number, offer.package):
            disk.version, disk.weights = self._first
            disk.bundled, disk.offered, self._bundles = (), -1, {}
        self.life += 1  # which ends its training
        self._join()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Notice) and not self._frozen:
            if serving.must_stop_serving(message, self.serves):
                self._note("stops serving release", self.serves)
                self.served, self.damaged = None, False
                self._report_release()
            carried = serving.carried_over_to_take(message, self.disk.release.number)
            if carried and not (self.fetching and self.fetching[0] == carried):
                self.fetching = (
                    carried,
                    self.world.now + MAX_DOWNLOAD_S * self.world.random.random(),
                )
        super()._on_message(message)

    def _on_tick(self) -> None:
        super()._on_tick()
        reaches = self.connected and self._gateway.running and not self._frozen
        if self.fetching and reaches and self.world.now >= self.fetching[1]:
            release, self.fetching = self.fetching[0].release, None
            if release.number > self.disk.release.number:
                self.disk.release = LastRelease(release.number)
                self._serve(release)
                self._report_release()

    def _fails(self, order: Install) -> bool:
        """Also a release for everyone, so that a rollback cannot count on being built."""
        return self.world.random.random() < self.world.storm.bad_releases

    def _install(self, order: Install) -> None:
        super()._install(order)
        if not self.disk.release.refusal:
            self._serve(read_release(order.release))

    def _serve(self, release: Release) -> None:
        self._note("serves release", release.number)
        self.served, self.damaged = release, False

    def _report_release(self) -> None:
        self.rules.on_installed(self.disk.release, self.disk.bundled, self.world.now)

    def serves_any_of(self, models: set[Model]) -> bool:
        return self.served is not None and Model.of(self.served) in models
