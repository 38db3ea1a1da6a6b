"""`edgefl device unpack` and `edgefl device pack`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from edgefl_models.errors import EdgeflError

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The device's folder.")]


@app.command()
def unpack(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `gateway pack`.")],
    token_file: Annotated[
        Path | None, typer.Option(help="Make the device's keys with this token first.")
    ] = None,
) -> None:
    """Take a one-shot job, and its release, from a file instead of the network."""
    from edgefl.storage.lock import locked
    from edgefl_device import parcels
    from edgefl_device.enrolment import prepare_from_file
    from edgefl_device.store import DeviceStore

    if token_file:
        prepare_from_file(folder, token_file)
    store = DeviceStore(folder)
    with locked(folder), closing(store.database):
        print(parcels.unpack(store, file))


@app.command()
def pack(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The parcel to write.")],
    data: Annotated[
        Path | None, typer.Option(help="A file or folder to train on. Without it, only enrol.")
    ] = None,
    code: Annotated[Path | None, typer.Option(help="The job's own model, if it has one.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for training; all cores by default.")
    ] = None,
    memory_limit_mb: Annotated[
        int | None, typer.Option(min=1, help="Train within this much memory.")
    ] = None,
    max_epsilon: Annotated[
        float | None, typer.Option(min=0, help="The owner's ceiling, as for `device run`.")
    ] = None,
    max_delta: Annotated[
        float | None, typer.Option(min=0, max=1, help="The ceiling's delta; 1e-5 by default.")
    ] = None,
) -> None:
    """Train for a one-shot job, and seal the upload in a file for the gateway."""
    from edgefl.storage.lock import locked
    from edgefl.training.local import TrainingOptions
    from edgefl_device import parcels
    from edgefl_device.accounts import set_ceiling
    from edgefl_device.learner import DataSource
    from edgefl_device.store import DeviceStore
    from edgefl_device.training_thread import TrainingThread

    store = DeviceStore(folder)
    for path in filter(None, (data, code)):
        if not path.exists():
            raise EdgeflError(f"{path}: no such file or folder.")
    options = TrainingOptions(threads or os.cpu_count() or 1, memory_limit_mb, code)
    with locked(folder), closing(store.database):
        set_ceiling(store.database, max_epsilon, max_delta)
        trained = parcels.pack(
            store, file, DataSource(data, TrainingThread(options)) if data else None
        )
    print(f"Packed this device's keys{' and its upload' * trained} in {file}")
