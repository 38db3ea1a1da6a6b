"""`edgefl gateway`. Each command imports what it needs, so that `--help` and `status` are quick."""

from collections.abc import Callable

import typer

from edgefl_gateway.cli import devices, files, jobs, running, upkeep

app = typer.Typer(help="Run the gateway, which combines the devices' updates.")

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Set up and run": (jobs.init, devices.invite, running.run, running.status, running.export),
    "Steer the job": (jobs.pause, jobs.resume, jobs.extend, jobs.new_job, jobs.rollback),
    "Keys and upkeep": (devices.revoke, upkeep.rotate, upkeep.backup, upkeep.restore, upkeep.log),
    "Without a network": (files.pack, files.unpack),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
