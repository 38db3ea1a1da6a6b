"""One schedule with an operator's commands, and what must hold once the fleet has settled."""

from collections.abc import Callable
from random import Random

from edgefl.harness.rehearsal.operations.device import OperatedDevice
from edgefl.harness.rehearsal.operations.gateway import Model, OperatedGateway
from edgefl.harness.rehearsal.play import Play
from edgefl.harness.rehearsal.schedule import Schedule
from edgefl.harness.rehearsal.world import Trace
from edgefl.rounds.recalling import served_release

COMMANDS_PER_STORM = 8


class OperatedPlay(Play):
    """A run that ends when every device that stays serves what it should, and the gateway knows."""

    gateway_kind, device_kind = OperatedGateway, OperatedDevice
    _gateway: OperatedGateway

    def __init__(self, schedule: Schedule, random: Random, trace: Trace | None) -> None:
        super().__init__(schedule, random, trace)
        self._fleet = [each for each in self._devices if isinstance(each, OperatedDevice)]
        for _ in range(COMMANDS_PER_STORM):
            self._world.after(random.uniform(0.1, 1) * self._calm_at, self._command)

    def _command(self) -> None:
        world, gateway = self._world, self._gateway
        commands: list[Callable[[float], bool | None]] = [
            gateway.new_job,
            gateway.rollback,
            gateway.rollback,
            self._revoke,
        ]
        commands += [gateway.restore_backup if gateway.has_backup else gateway.back_up] * 2
        command = world.random.choice(commands)
        world.note("operator:", command.__name__)
        if command(world.random.uniform(0.1, 3)) is not False:
            world.faults[command.__name__.lstrip("_")] += 1

    def _revoke(self, down_s: float) -> bool:
        """Only a device that the job can do without."""
        if spare := [device for device in self._fleet if not device.board.stays]:
            self._gateway.revoke(self._world.random.choice(spare).name, down_s)
        return bool(spare)

    def _unfinished(self) -> str:
        gateway, staying = self._gateway, [each for each in self._fleet if not each.retired]
        self._promise = gateway.promise
        if self._world.now < self._calm_at or not gateway.running:
            return "the faults go on"
        if any(each.offer != gateway.folder.offer for each in staying):
            return "a device never takes the fleet's job"
        return super()._unfinished() or next(filter(None, map(self._fault_of, staying)), "")

    def _fault_of(self, device: OperatedDevice) -> str:
        gateway = self._gateway
        member, fleets = gateway.rules.roster.members.get(device.name), self._fleets_model()
        if device.serves_any_of(gateway.folder.withdrawn):
            return "a connected device keeps a withdrawn model"
        sound = fleets and device.serves_any_of({fleets}) and not device.damaged
        if fleets and not (sound or device.disk.release.refusal):
            return "a connected device lacks the fleet's release"
        if member is None or member.serves != device.serves:
            return "the status does not name what a device serves"
        if device.retracted.revoked & gateway.rules.roster.members.keys():
            return "a revoked device is back in the fleet"
        return ""

    def _fleets_model(self) -> Model | None:
        release = served_release(self._gateway.disk.releases)
        return Model.of(release) if release else None
