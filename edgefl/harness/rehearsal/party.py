"""What the gateway and a device share: they start, lose their link, and crash."""

from collections.abc import Callable

from edgefl.harness.rehearsal.promise import Promise
from edgefl.harness.rehearsal.world import Crash, Letter, World


class Party:
    """`life` counts its starts. What an earlier life had planned never happens."""

    def __init__(self, name: str, world: World, promise: Promise) -> None:
        self.name, self.world, self.promise = name, world, promise
        self.running = False
        self.connected = True
        self.life = 0
        self.retired = False

    def start(self) -> None:
        if not (self.running or self.retired):
            self.world.note(self.name or "gateway", "starts")
            self.running = True
            self.life += 1
            self._boot()
            self._attempt(self._on_connected)

    def kill(self, down_s: float) -> None:
        if self.running:
            self.world.note(self.name or "gateway", "is down")
            self.running = False
            self.world.after(down_s, self.start)

    def cut(self, down_s: float) -> None:
        self.world.note(self.name or "gateway", "loses its link")
        self.connected = False
        self.world.after(down_s, self.restore)

    def restore(self) -> None:
        if not self.connected:
            self.world.note(self.name or "gateway", "has its link back")
            self.connected = True
            self._attempt(self._on_connected)

    def tick(self) -> None:
        self._attempt(self._on_tick)

    def receive(self, letter: Letter) -> None:
        if self.running and self.connected:
            self.world.note(self.name or "gateway", "<-", letter.sender, letter.message)
            self._attempt(self._on_letter, letter)

    def _attempt(self, handle: Callable[..., None], *arguments: object) -> None:
        if self.running:
            try:
                handle(*arguments)
            except Crash:
                self.kill(self.world.random.uniform(0.1, 5))

    def _boot(self) -> None:
        raise NotImplementedError

    def _on_connected(self) -> None:
        raise NotImplementedError

    def _on_tick(self) -> None:
        raise NotImplementedError

    def _on_letter(self, letter: Letter) -> None:
        raise NotImplementedError
