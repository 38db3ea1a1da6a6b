import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "test_my_fleet.py"


@pytest.mark.slow
def test_documented_example_passes_in_a_project_of_its_own(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-rp", "--basetemp", tmp_path / "scratch"]
    done = subprocess.run(
        [*command, "-p", "edgefl.simulation.pytest_plugin"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED test_my_fleet.py::test_devices_agree" in done.stdout  # skipped, it exits 0 too


def test_loading_the_plugin_loads_no_heavy_library():
    code = "import sys, edgefl.simulation.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "amqtt", "paho", "cryptography"} & set(loaded)
