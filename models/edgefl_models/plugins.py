"""The one registry. Built-in parts and other packages' are found alike, by their entry points."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from edgefl_models.errors import EdgeflError

# The job file's tables that belong to plugins, by name.
Tables = dict[str, dict[str, Any]]

_Plugin = TypeVar("_Plugin")
_Settings = TypeVar("_Settings", bound="PluginSettings")


class HasTables(Protocol):
    """Whatever carries plugins' settings: a job, or a model spec."""

    @property
    def tables(self) -> Tables: ...


class PluginSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A plugin's own table of the job file.

    Subclass it with a field for each key, each with a default, and set `table` to the table's
    name. Then give the subclass as the plugin's `Settings` attribute.
    """

    table: ClassVar[str]

    @classmethod
    def of(cls: type[_Settings], holder: HasTables) -> _Settings:
        """The values in a job or a model spec, with defaults for the keys that it lacks."""
        return msgspec.convert(holder.tables.get(cls.table, {}), cls)

    def conflicts(self, job: Any) -> Iterator[str]:
        """Why these values cannot hold together, or with the rest of the job. One text a cause."""
        return iter(())


class MissingPlugin(EdgeflError):
    """A job or a bundle names a plugin that is not installed here, or that fails to load."""


@cache
def _entry_points() -> metadata.EntryPoints:
    # Each call reads every installed distribution, which is slow on an SD card.
    return metadata.entry_points()  # type: ignore[return-value]


class Registry(Mapping[str, _Plugin], Generic[_Plugin]):
    """The plugins of one entry-point group, by name. Each is imported when first asked for.

    `key` is the job key that chooses among them, and `also` holds its values that name no plugin.
    """

    def __init__(self, group: str, key: str, also: tuple[str, ...] = ()) -> None:
        self.group, self.key, self.also = group, key, also

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(_entry_points().select(group=self.group).names))

    def __len__(self) -> int:
        return len([*iter(self)])

    def __contains__(self, name: object) -> bool:
        return name in [*iter(self)]

    def __getitem__(self, name: str) -> _Plugin:
        """Raises MissingPlugin."""
        return _load(self.group, self.key, self.also, name)

    def working(self) -> Iterator[tuple[str, _Plugin]]:
        """Those that load. A broken plugin must fail only the jobs that choose it."""
        for name in self:
            try:
                plugin = self[name]
            except MissingPlugin:
                continue
            yield name, plugin


@cache
def _load(group: str, key: str, also: tuple[str, ...], name: str) -> Any:
    installed = _entry_points().select(group=group)
    targets = {each.value: each for each in installed.select(name=name)}
    if not targets:
        raise MissingPlugin(
            f'{key} is "{name}". Choose from: {", ".join([*sorted(installed.names), *also])}. '
            "Or install the plugin that has it."
        )
    if len(targets) > 1:
        raise MissingPlugin(
            f'{key} is "{name}", which is both {" and ".join(sorted(targets))}. Uninstall one.'
        )
    (entry,) = targets.values()
    try:
        return entry.load()
    except Exception as error:  # a plugin's module may raise anything
        raise MissingPlugin(
            f'{key} is "{name}", and {entry.value} fails to load: {error!r}. Install it again.'
        ) from error
