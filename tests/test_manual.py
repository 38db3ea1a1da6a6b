"""The manual's commands and examples, taken from the pages themselves."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.main import get_command

import benchmarks
from edgefl import bench
from edgefl.cli import app
from ports import first_of_two_free_ports

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for language, code in found if language in languages]


def command_lines(page):
    """What follows `edgefl` in the page's code blocks, up to any comment or redirection."""
    joined = re.sub(r"\\\n|\n +(?=\[--)", " ", "".join(blocks(page, "", "sh", "ini")))
    return re.findall(r"(?:^|/bin/)edgefl (.*?)(?= 2?>| [#<&|]|$)", joined, re.MULTILINE)


def mentions(page):
    """The commands in its running text, which may leave out `edgefl` and their arguments."""
    prose = " ".join(BLOCK.sub("", page.read_text()).split())
    spans = re.findall(r"`([^`]+)`", prose)
    return [s.removeprefix("edgefl ") for s in spans if re.match(r"(edgefl|gateway|device) ", s)]


def check(line, *, whole):
    """Raises unless the command and its options exist. A whole line must also parse."""
    command, words = get_command(app), shlex.split(line)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
    assert set(re.findall(r"--[a-z-]+", " ".join(words))) <= known
    if whole and not re.search(r"\[[-A-Z]|\.\.\.", line):
        command.make_context(command.name, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_in_the_manual_parses(page):
    for line in command_lines(page):
        check(line, whole=True)
    for line in mentions(page):
        check(line, whole=False)


def test_the_search_for_commands_finds_them():
    assert sum(len(command_lines(page)) for page in PAGES) > 60
    assert sum(len(mentions(page)) for page in PAGES) > 60


@pytest.mark.parametrize(
    ("command", "suite"), [("edgefl bench", bench), ("python -m benchmarks", benchmarks)]
)
def test_each_benchmark_is_named_with_the_command_that_has_it(command, suite):
    manual = " ".join(" ".join(page.read_text() for page in PAGES).split())
    named = set(re.findall(rf"{command} ([a-z][\w-]*)", manual))
    assert named and named <= suite.BENCHMARKS.keys()


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md"])
def test_the_contents_lead_to_every_page(contents):
    linked = set(re.findall(r"([\w-]+\.md)[)#]", (ROOT / contents).read_text().lower()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked == {"index.md"}


def output_of(command, folder):
    """With edgefl on the PATH. Whatever the command leaves in the background ends with it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=output,
            start_new_session=True,
        )
    try:
        assert process.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return (folder / "output.txt").read_text()


@pytest.mark.slow
def test_the_tutorial_runs_and_shows_what_it_says(tmp_path):
    page, port = ROOT / "docs/tutorial.md", first_of_two_free_ports()
    install, *steps = blocks(page, "sh")
    assert install.startswith("make demo")
    script = "".join(steps).replace("18830", str(port)).replace("8080", str(port + 1))
    output = output_of(["bash", "-e", "-o", "pipefail", "-c", script], tmp_path)

    rows, _, simulated_answers, fleet_answers = blocks(page, "text")
    assert output.startswith(rows)
    assert simulated_answers == fleet_answers and output.count(fleet_answers) == 2
    compressed, uncompressed = (
        json.loads((tmp_path / run / "report.json").read_text())
        for run in ("compressed", "uncompressed")
    )
    assert compressed["score"] > 0.9 and 10 * compressed["up_bytes"] < uncompressed["up_bytes"]
    assert "uncompressed" in (tmp_path / "comparison.html").read_text()
    assert (tmp_path / "model/model.onnx").exists()


@pytest.mark.slow
def test_the_sensor_tutorial_runs_and_finds_the_worn_bearing(tmp_path):
    page = ROOT / "docs/sensor-tutorial.md"
    script = "".join(blocks(page, "sh")).replace("18830", str(first_of_two_free_ports()))
    output = output_of(["bash", "-e", "-o", "pipefail", "-c", script], tmp_path)

    inspected, shown = blocks(page, "text")
    assert output.startswith(inspected)
    first, as_shown = (json.loads(re.findall(r"^\{.*", each, re.M)[0]) for each in (output, shown))
    assert first.keys() == as_shown.keys() and first["columns"][0] == "vibration"
    ((sound, worn),) = re.findall(r"Alarms: (\d+) of 200 sound rows, (\d+) of", output)
    assert int(sound) < 30 and int(worn) > 80
    saved = "".join(file.read_text() for file in tmp_path.glob("pump-1/rows/rows-*"))
    assert saved.count("\n") == 300 - int(sound) - int(worn)


@pytest.mark.slow
def test_the_python_examples_run_in_order(tmp_path):
    checks = """
assert min(run.score for run in (report, fedprox, fedadam)) > 0.5
assert comparison.names == ["fedavg", "fedprox", "fedadam"]
assert "<svg" in report._repr_html_()
assert device.status()["round"] == job["rounds"]
"""
    script = "".join(blocks(ROOT / "docs/python.md", "python")) + checks
    output_of([sys.executable, "-c", script], tmp_path)
    assert [*tmp_path.glob("curves/fedadam/events.*")]
    assert [*tmp_path.glob("mlruns/*/*/metrics/test_score")]
