"""A folder on a disk that promises no more than POSIX: only what was synced is safe."""

from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from benchmarks.faults.system_calls import Call

# Each path's content, or None for a folder.
Image = dict[str, bytes | None]
# Whether one unsynced change, of a folder's names or else of a file's data, reached the disk.
Luck = Callable[[bool], bool]


class _File:
    def __init__(self, content: bytes = b"") -> None:
        self.synced = content
        self.changes: list[tuple[int, bytes | None]] = []

    def after_cut(self, luck: Luck) -> bytes:
        content = bytearray(self.synced)
        for offset, written in self.changes:
            if luck(False):
                content.extend(bytes(max(0, offset - len(content))))
                end = len(content) if written is None else offset + len(written)
                content[offset:end] = written or b""
        return bytes(content)


class _Folder:
    def __init__(self) -> None:
        self.synced: dict[str, _File | _Folder] = {}
        self.changes: list[dict[str, _File | _Folder | None]] = []

    def after_cut(self, luck: Luck) -> "dict[str, _File | _Folder]":
        entries: dict[str, _File | _Folder | None] = dict(self.synced)
        for change in self.changes:
            if luck(True):
                entries |= change
        return {name: entry for name, entry in entries.items() if entry}


def nothing_lost(_: bool) -> bool:
    return True


def _read(path: Path) -> _File | _Folder:
    if path.is_file():
        return _File(path.read_bytes())
    folder = _Folder()
    folder.synced = {p.name: _read(p) for p in path.iterdir() if not p.name.endswith("-shm")}
    return folder


class VolatileDisk:
    """Starts as `folder` is now, and follows the calls that a program makes on it."""

    def __init__(self, folder: Path) -> None:
        self._root = _read(folder)
        self._positions: dict[str, int] = {}

    def follow(self, call: Call) -> bool:
        """Returns whether the call wrote or synced anything."""
        path, target = call.paths[0], call.paths[-1]
        entry = self._find(path)
        match call.name:
            case "open":
                return self._open(call)
            case "lseek":
                self._positions[call.descriptor] = call.offset
                return False
            case "write" | "writev":
                self._write(entry, call.descriptor, call.content)
            case "sendfile":
                source = self._find(target).after_cut(nothing_lost)
                self._write(entry, call.descriptor, source[call.offset :][: call.size])
            case "pwrite64":
                entry.changes.append((call.offset, call.content))
            case "ftruncate":
                entry.changes.append((call.offset, None))
            case "fsync" | "fdatasync":
                entry.synced, entry.changes = entry.after_cut(nothing_lost), []
            case "mkdir":
                self._name({path: _Folder()})
            case "unlink" | "rmdir":
                self._name({path: None})
            case "link":
                self._name({target: entry})
            case "rename":
                self._name({path: None, target: entry})
        return True

    def after_cut(self, luck: Luck) -> Image:
        image: Image = {}
        waiting = [(PurePath(), self._root)]
        while waiting:
            path, entry = waiting.pop()
            if isinstance(entry, _File):
                image[str(path)] = entry.after_cut(luck)
            else:
                image[str(path)] = None
                waiting += [(path / name, inner) for name, inner in entry.after_cut(luck).items()]
        return image

    def _write(self, file: _File, descriptor: str, content: bytes) -> None:
        file.changes.append((self._positions[descriptor], content))
        self._positions[descriptor] += len(content)

    def _open(self, call: Call) -> bool:
        entry = self._find(call.paths[0])
        if entry is None:
            self._name({call.paths[0]: _File()})
        elif "O_TRUNC" in call.flags:
            entry.changes.append((0, None))
        appends = entry and "O_APPEND" in call.flags
        self._positions[call.descriptor] = len(entry.after_cut(nothing_lost)) if appends else 0
        return entry is None or "O_TRUNC" in call.flags

    def _find(self, path: str | PurePath) -> Any:
        entry: Any = self._root
        for name in PurePath(path).parts:
            entry = entry.after_cut(nothing_lost).get(name)
        return entry

    def _name(self, entries: dict[str, Any]) -> None:
        """The changes within one folder are atomic, as a rename is."""
        for parent in {PurePath(path).parent for path in entries}:
            own = {PurePath(p).name: e for p, e in entries.items() if PurePath(p).parent == parent}
            self._find(parent).changes.append(own)
