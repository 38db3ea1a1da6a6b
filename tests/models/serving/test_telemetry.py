import os
import subprocess
import sys

SWITCHES = ("ORT_DISABLE_TELEMETRY", "CI")


def test_onnx_runtime_starts_without_its_telemetry(tmp_path):
    # With telemetry on, it writes an identifier and a queue of events into the cache folder.
    own = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    folders = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", "import edgefl_models.serving"]
    subprocess.run(command, env=own | folders, check=True)
    assert list(tmp_path.iterdir()) == []
