"""Replays a program's system calls, from strace, on a disk where only what was synced is safe."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

_CALLS = (
    "/^(open|mkdir|unlink|link|rename)(at2?)?$,"
    "/^(rmdir|write|writev|pwrite64|lseek|sendfile|fsync|fdatasync|ftruncate)$"
)
_ENDED = re.compile(r"(\w+)\((.*)\) += (\d+)(?:<(.*)>)?")
_TEXT = r"(?:\\x..)*"

# Each path's content, or None for a folder.
Image = dict[str, bytes | None]
# Whether one unsynced change, of a folder's names or else of a file's data, reached the disk.
Luck = Callable[[bool], bool]


class SystemCall(NamedTuple):
    """A call that succeeded. `paths` are relative to the folder, which is "."."""

    thread: str
    name: str
    paths: list[str]
    descriptor: str = ""
    flags: str = ""
    content: bytes = b""
    offset: int = 0
    size: int = 0


def recorder(trace: Path) -> list[str]:
    """To put before a command. The command keeps its process id."""
    options = ["-D", "-f", "-y", "-xx", "-qq", "--seccomp-bpf", f"-s{2**26}", f"-etrace={_CALLS}"]
    return ["strace", *options, f"-o{trace}"]


def read_calls(trace: Path, folder: Path) -> Iterator[SystemCall]:
    begun: dict[str, str] = {}
    for line in trace.read_text().splitlines():
        thread, text = line.split(maxsplit=1)
        if text.endswith("<unfinished ...>"):
            begun[thread] = text.removesuffix(" <unfinished ...>")
            continue
        if text.startswith("<..."):
            text = begun.pop(thread) + text.partition("resumed>")[2]
        if ended := _ENDED.fullmatch(text):
            call = _call(thread, *ended.groups())
            # SQLite maps its index into memory, and rebuilds it after a crash.
            if all(Path(p).is_relative_to(folder) and not p.endswith("-shm") for p in call.paths):
                yield call._replace(paths=[str(Path(p).relative_to(folder)) for p in call.paths])


def _bytes(escaped: str) -> bytes:
    return bytes.fromhex(escaped.replace("\\x", ""))


def _call(thread: str, name: str, arguments: str, result: str, opened: str | None) -> SystemCall:
    name, last = re.sub(r"at2?$", "", name), arguments.rpartition(", ")[2]
    if name == "open":
        return SystemCall(thread, name, [_bytes(opened or "").decode()], result, flags=arguments)
    if name in ("mkdir", "rmdir", "unlink", "link", "rename"):
        places = re.findall(f'(?:<({_TEXT})>, )?"({_TEXT})"', arguments)
        paths = [str(Path(_bytes(base).decode(), _bytes(path).decode())) for base, path in places]
        return SystemCall(thread, name, paths)
    descriptor, _, rest = arguments.partition("<")
    path = _bytes(re.findall(f"^{_TEXT}", rest)[0]).decode()
    if name == "lseek":
        return SystemCall(thread, name, [path], descriptor, offset=int(result))
    if name == "sendfile":
        source, start = re.findall(rf"<({_TEXT})>, \[(\d+)\]", rest)[0]
        paths = [path, _bytes(source).decode()]
        return SystemCall(thread, name, paths, descriptor, offset=int(start), size=int(result))
    content = _bytes("".join(rest.split('"')[1::2]))[: int(result)]
    offset = int(last) if name in ("pwrite64", "ftruncate") else 0
    return SystemCall(thread, name, [path], descriptor, content=content, offset=offset)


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
    """A model of a disk's cache. It starts as `folder` is now, and follows a program's calls."""

    def __init__(self, folder: Path) -> None:
        self._root = _read(folder)
        self._positions: dict[str, int] = {}

    def follow(self, call: SystemCall) -> bool:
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

    def _open(self, call: SystemCall) -> bool:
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
