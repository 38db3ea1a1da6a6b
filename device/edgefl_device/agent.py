"""The device's loop: joins the fleet, then feeds events to the rules and does what they ask."""

import logging
import threading
import time
from contextlib import closing

import msgspec

from edgefl.job import Job
from edgefl.methods import check_choices
from edgefl.storage.live import LiveFile
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Packet
from edgefl.wire.messages import Message, Notice, Piece, Status
from edgefl_device.allowance import Limits
from edgefl_device.download import Download
from edgefl_device.learner import DataSource, Outcome
from edgefl_device.member import Member
from edgefl_device.session import Contact, Session
from edgefl_device.status import LiveView
from edgefl_device.store import KIT, Store
from edgefl_models.errors import EdgeflError

log = logging.getLogger(__name__)


class Agent:
    """With `strict`, any trouble with the data or the training ends the program."""

    def __init__(
        self, store: Store, source: DataSource | None, limits: Limits, *, strict: bool = False
    ) -> None:
        store.database.check()
        self.member: Member | None = None
        self._store, self._source, self._limits, self._strict = store, source, limits, strict
        self._events = Events()
        self._session = Session(store, self._events, self._on_progress)
        self._live = LiveFile(store.folder)
        self._download: Download | None = None
        self._needs_upgrade = False

    def run(self, stop: threading.Event, until_done: bool) -> None:
        self._join()
        if until_done and self.member and self.member.rules.done:
            return
        with self._session.link, closing(self._events):
            try:
                while not (stop.is_set() or (until_done and self._is_done())):
                    self._handle(self._events.next())
                    self._on_tick(time.monotonic())
            finally:
                self._session.send(self.member.rules.farewell() if self.member else self._leaving())
        if self.member:
            self.member.allowance.save()
        self._show(time.monotonic())

    def _is_done(self) -> bool:
        if self._needs_upgrade:
            raise EdgeflError("This fleet's job needs a newer edgefl. Upgrade it on this device.")
        return self.member is not None and self.member.rules.done

    def _leaving(self) -> Status:
        return Status("stopped", serial=self._session.first_serial or 0)

    def _join(self) -> None:
        """Goes as far towards taking part as what the gateway has sent allows."""
        offer = self._session.membership.offer
        if offer is None or self._needs_upgrade:
            return
        try:
            job = msgspec.json.decode(offer.job, type=Job)
            check_choices(job, simulated=True)
        except (msgspec.DecodeError, EdgeflError) as error:
            log.warning("this job needs a newer edgefl: %s", error)
            self._needs_upgrade = True
            return
        if not (self._store.folder / KIT).exists():
            if self._download is None:
                log.info("fetching the model's files: %s bytes", f"{offer.kit_bytes:,}")
                self._download = Download(self._store.folder, offer)
            if not self._download.done:
                self._download.retry.restart(time.monotonic(), after_s=0)
                return
        self._download = None
        self.member = Member(
            job, self._store, self._session, self._events, self._source, self._limits, self._strict
        )
        if self._session.first_serial is not None:
            self.member.on_contact(Contact(fresh=True))

    def _handle(self, event: object) -> None:
        if isinstance(event, Packet | Connected):
            event = self._session.handle(event)
        if not self._session.compatible:
            self._needs_upgrade = True
        elif self.member is None:
            self._handle_while_joining(event)
        elif isinstance(event, Contact):
            self.member.on_contact(event)
        elif isinstance(event, Outcome):
            self.member.on_outcome(event)
        elif isinstance(event, Message):
            self.member.on_message(event)

    def _handle_while_joining(self, event: object) -> None:
        if isinstance(event, Contact):
            self._join()
        elif isinstance(event, Piece) and self._download:
            self._download.on_piece(event, time.monotonic())
            if self._download.done:
                self._join()
        elif isinstance(event, Notice) and event.ask:
            serial = self._session.first_serial or 0
            self._session.send(
                Status("needs-upgrade" if self._needs_upgrade else "joining", serial=serial)
            )

    def _on_progress(self) -> None:
        if self._download:
            self._download.retry.postpone(time.monotonic())
        if self.member:
            self.member.rules.on_progress(time.monotonic())

    def _on_tick(self, now: float) -> None:
        self._session.on_tick(now)
        if self._download and self._download.retry.fires(now):
            self._session.send(self._download.request())
        if self.member and not self._needs_upgrade:
            self.member.on_tick(now)
        if self._live.is_due(now):
            self._show(now)

    def _show(self, now: float) -> None:
        view = self.member.view() if self.member else LiveView()
        view = msgspec.structs.replace(
            view,
            state="needs-upgrade" if self._needs_upgrade else view.state,
            dropped=dict(self._session.endpoint.dropped),
            problem=self._session.link.problem or view.problem,
        )
        self._live.show(view, now)
