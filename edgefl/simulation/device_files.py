"""Files that belong to one device: its share of a folder, and its own test rows."""

from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import structs

from edgefl.simulation.settings import SimulateSettings
from edgefl_models.data import Profile, Share, column_kinds, hold_out, partition
from edgefl_models.data.formats import data_files
from edgefl_models.data.guessing import UNLABELLED_TASKS, named_columns
from edgefl_models.data.names import listed
from edgefl_models.data.splitting import MAX_DEVICES, device_names
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

BY_FILE = "file"  # as simulate.partition


def files_by_device(folder: Path, data: DataSettings) -> dict[str, Path]:
    files = _by_stem(folder, data)
    if not folder.is_dir() or len(files) > MAX_DEVICES:
        raise EdgeflError(
            f'simulate.partition "file" makes a device of each file in a folder, and {folder} '
            f"{'has too many' if folder.is_dir() else 'is none'}. Name a folder of up to "
            f"{MAX_DEVICES:,}, or choose another partition."
        )
    return dict(zip(device_names([*files]), files.values(), strict=True))


def hold_out_of_each(whole: Path, profile: Profile, folder: Path, seed: int) -> tuple[Path, Path]:
    """A training folder and a test folder, each with a file of every device's name."""
    folders = folder / "train", folder / "test"
    for name, file in files_by_device(whole, profile.data).items():
        parts = hold_out(file, profile.data, folder / "parts" / name, seed, time=profile.time)
        for part, side in zip(parts, folders, strict=True):
            side.mkdir(exist_ok=True)
            part.rename(side / f"{name}{part.suffix}")
    return folders


def shares_by_file(
    train: Path, data: DataSettings, devices: int | None, folder: Path
) -> list[Share]:
    """Copies, as a Byzantine device's file is changed."""
    files = files_by_device(train, data)
    if devices not in (None, len(files)):
        raise EdgeflError(
            f"simulate.devices is {devices}, but {train} has {len(files):,} files, and each is "
            "a device. Remove simulate.devices."
        )
    return [
        structs.replace(partition(file, data, "iid", 1, folder / name, 0)[0], name=name)
        for name, file in files.items()
    ]


def own_tests(
    train: Path,
    test: Path,
    data: DataSettings,
    settings: SimulateSettings,
    names: Iterable[str],
    folder: Path,
    note: Callable[[str], None],
) -> dict[str, Path]:
    """The test rows of each device that has some. Empty if the test data is the whole fleet's."""
    column = settings.partition.partition("column:")[2].strip()
    scales_devices = data.scaling == "device" or data.task in UNLABELLED_TASKS
    if settings.partition == BY_FILE and test.is_dir():
        owners = dict(zip(_by_stem(train, data), names, strict=True))
        tests = {owners.get(stem, f'"{stem}"'): file for stem, file in _by_stem(test, data).items()}
        names = owners.values()
    elif (
        column
        and scales_devices
        and not settings.devices
        and column in column_kinds(test, [column])
    ):
        shares = partition(test, data, settings.partition, None, folder, 0)
        tests = {share.name: share.path for share in shares}
    else:
        return {}
    own = {name: tests.pop(name) for name in names if name in tests}
    if own and tests and scales_devices:
        note(f"Left out of the score, as no device trained on them: {listed([*tests])}.")
    return own


def _by_stem(folder: Path, data: DataSettings) -> dict[str, Path]:
    """By their path in the folder, with the suffix only where it tells two apart."""
    files = [*data_files(folder, named_columns(data))]
    paths = [file.relative_to(folder if folder.is_dir() else file.parent) for file in files]
    stems = [str(Path(str(path).removesuffix(".gz")).with_suffix("")) for path in paths]
    return dict(
        zip(stems if len(set(stems)) == len(stems) else map(str, paths), files, strict=True)
    )
