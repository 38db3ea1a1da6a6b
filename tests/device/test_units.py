import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from edgefl.cli import app

ROOT = Path(__file__).parents[2]
UNITS = sorted([*ROOT.glob("device/*.service"), *ROOT.glob("gateway/*.service")])
assert UNITS  # or pytest would skip every test here
PROGRAM = "/opt/edgefl/bin/edgefl"
MAX_EXPOSURE = 20  # of 100

pytestmark = pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)


def analyze(*arguments):
    if not shutil.which("systemd-analyze") and not os.environ.get("CI"):
        pytest.skip("systemd-analyze is not installed")
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


def test_systemd_finds_nothing_to_object_to(unit, tmp_path):
    installed = tmp_path / unit.name
    installed.write_text(unit.read_text().replace(PROGRAM, sys.executable))
    done = analyze("verify", installed)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_unit_is_hardened_and_watched(unit):
    done = analyze("security", "--offline=true", f"--threshold={MAX_EXPOSURE}", unit)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^Type=notify$.*^WatchdogSec=[1-9]", unit.read_text(), re.M | re.S)


def test_unit_runs_a_command_that_edgefl_has(unit):
    (line,) = re.findall(r"^ExecStart=(.*)", unit.read_text().replace("\\\n", " "), re.M)
    program, group, name, *arguments = shlex.split(line)
    assert program == PROGRAM
    get_command(app).commands[group].commands[name].make_context(name, arguments)
