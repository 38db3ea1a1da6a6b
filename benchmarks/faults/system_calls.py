"""Records, with strace, what a program asks of the files in one folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CALLS = (
    "/^(open|mkdir|unlink|link|rename)(at2?)?$,"
    "/^(rmdir|write|writev|pwrite64|lseek|sendfile|fsync|fdatasync|ftruncate)$"
)
_ENDED = re.compile(r"(\w+)\((.*)\) += (\d+)(?:<(.*)>)?")
_TEXT = r"(?:\\x..)*"


class Call(NamedTuple):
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


def read_calls(trace: Path, folder: Path) -> Iterator[Call]:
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


def _call(thread: str, name: str, arguments: str, result: str, opened: str | None) -> Call:
    name, last = re.sub(r"at2?$", "", name), arguments.rpartition(", ")[2]
    if name == "open":
        return Call(thread, name, [_bytes(opened or "").decode()], result, flags=arguments)
    if name in ("mkdir", "rmdir", "unlink", "link", "rename"):
        places = re.findall(f'(?:<({_TEXT})>, )?"({_TEXT})"', arguments)
        paths = [str(Path(_bytes(base).decode(), _bytes(path).decode())) for base, path in places]
        return Call(thread, name, paths)
    descriptor, _, rest = arguments.partition("<")
    path = _bytes(re.findall(f"^{_TEXT}", rest)[0]).decode()
    if name == "lseek":
        return Call(thread, name, [path], descriptor, offset=int(result))
    if name == "sendfile":
        source, start = re.findall(rf"<({_TEXT})>, \[(\d+)\]", rest)[0]
        paths = [path, _bytes(source).decode()]
        return Call(thread, name, paths, descriptor, offset=int(start), size=int(result))
    content = _bytes("".join(rest.split('"')[1::2]))[: int(result)]
    offset = int(last) if name in ("pwrite64", "ftruncate") else 0
    return Call(thread, name, [path], descriptor, content=content, offset=offset)
