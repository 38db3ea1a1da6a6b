"""Reads a job from its TOML file and from --set, and explains what is wrong with it."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from edgefl.job import Job
from edgefl.job.conflicts import conflicts
from edgefl.method_settings import SPLIT
from edgefl_models.errors import EdgeflError

MAX_JOB_BYTES = 2**20

Table = dict[str, Any]


def _walk(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in structs.fields(kind):
        yield prefix + field.name, field.type
        if _is_table(field.type):
            yield from _walk(field.type, f"{prefix}{field.name}.")


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


KEYS = dict(_walk(Job))


def load_job(path: Path | None, overrides: Sequence[str] = ()) -> Job:
    """Paths come back absolute: a file's are relative to it, and those of --set to here."""
    values: Table = {}
    if path is not None:
        values |= _checked(_read(path), str(path), path.parent)
    for override in overrides:
        values |= _checked(_parse_override(override), f"--set {override}", Path())
    if values.get("privacy.secure_sum"):
        values.setdefault("exchange.codec", "auto")
    if values.get("model.layers") == 1 and values.get("method") == SPLIT:
        values.setdefault("split.head_layers", 0)
    nested: Table = {}
    for key, value in values.items():
        *tables, name = key.split(".")
        table = nested
        for part in tables:
            table = table.setdefault(part, {})
        table[name] = value
    job = msgspec.convert(nested, Job)
    if conflict := next(conflicts(job), None):
        raise EdgeflError(f"{path or 'The job'}: {conflict}")
    return _in_one_round(job) if job.uploads_once else job


def _in_one_round(job: Job) -> Job:
    """A device that uploads once first takes the steps of all the rounds."""
    steps = _converted("train.steps", job.rounds * job.train.steps, "rounds x train.steps")
    return structs.replace(job, rounds=1, train=structs.replace(job.train, steps=steps))


def job_text(job: Job) -> bytes:
    """A job file that loads as `job`."""

    def without_none(table: Table) -> Table:
        return {
            key: without_none(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    return msgspec.toml.encode(without_none(msgspec.to_builtins(job)))


def _read(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
        if len(content) > MAX_JOB_BYTES:
            raise EdgeflError(f"{path}: a job file holds at most 1 MiB. Is this a data file?")
        return msgspec.toml.decode(content.decode("utf-8-sig"))
    except OSError as error:
        raise EdgeflError(f"{path}: cannot read the job file: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise EdgeflError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise EdgeflError(f"{path}: not valid TOML: {error}") from error


def _parse_override(override: str) -> Table:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise EdgeflError(f"--set {override}: write KEY=VALUE, such as train.steps=8.")
    try:
        return {key: msgspec.toml.decode(f"value = {text}")["value"]}
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {key: text}


def _checked(table: Table, source: str, folder: Path, prefix: str = "") -> Table:
    values: Table = {}
    for name, value in table.items():
        key = prefix + name
        if key not in KEYS:
            raise EdgeflError(f"{source}: unknown key {key}. {_suggestion(key)}")
        if not _is_table(KEYS[key]):
            values[key] = _resolved(key, _converted(key, value, source), folder)
        elif isinstance(value, dict):
            values |= _checked(value, source, folder, f"{key}.")
        else:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise EdgeflError(f"{source}: {key} is a table. Set one of its keys, as in {example}.")
    return values


def _suggestion(key: str) -> str:
    key = key.lower()
    name = key.rpartition(".")[2]
    nearest = (
        difflib.get_close_matches(key, KEYS, n=1, cutoff=0.9)
        or [known for known in KEYS if known.rpartition(".")[2] == name]
        or difflib.get_close_matches(key, KEYS, n=1, cutoff=0)
    )
    return f"Did you mean {nearest[0]}?"


def _converted(key: str, value: Any, source: str) -> Any:
    if key == "data.inputs" and isinstance(value, str):
        value = [value]
    if key == "data.labels" and isinstance(value, list):
        value = [str(label) if type(label) is int else label for label in value]
    try:
        return msgspec.convert(value, KEYS[key])
    except msgspec.ValidationError as error:
        cause = str(error).replace("`", "").replace(" | null", "")
        kind = msgspec.inspect.type_info(KEYS[key])
        if choices := getattr(getattr(kind, "types", [kind])[0], "values", None):
            cause = f"Choose from: {', '.join(map(str, choices))}"
        raise EdgeflError(f"{source}: {key} cannot be {value!r:.80}. {cause}.") from error


def _resolved(key: str, value: Any, folder: Path) -> Any:
    def absolute(path: str) -> str:
        # Path.expanduser raises on a name such as "~old.csv".
        return str((folder / os.path.expanduser(path)).absolute())  # noqa: PTH111

    if key in ("data.train", "data.validation", "data.test", "model.start_from"):
        return absolute(value)
    if key == "model.name":
        if value.startswith("hf:") and value[3:] and Path(absolute(value[3:])).is_dir():
            return f"hf:{absolute(value[3:])}"
        if code := re.fullmatch(r"(?!hf:)(.+\.py):(\w+)", value):
            return f"{absolute(code[1])}:{code[2]}"
    return value
