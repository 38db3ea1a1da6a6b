import os
import re
import shutil
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from deployment import Deployment, finish
from edgefl.harness.brokers import Broker, installed

SERVING = Path(__file__).parents[2] / "requirements" / "serving.txt"


@pytest.fixture(scope="session")
def finished_fleet(tmp_path_factory):
    """Device "a" has trained for two rounds and holds their two releases. The broker stays."""
    with (
        Broker("mosquitto" if installed("mosquitto") else "embedded") as broker,
        Deployment(tmp_path_factory.mktemp("fleet"), broker.url) as fleet,
    ):
        fleet.init("rounds=2", "round.release_every=1", "train.steps=30", "round.quorum=1")
        fleet.start_gateway()
        fleet.enrol("a")
        fleet.enrol("newcomer")
        finish(fleet.start_device("a", "--until-done"))
        yield fleet


@pytest.fixture
def device(finished_fleet, tmp_path):
    """A copy of device "a" that a test may spoil."""
    return shutil.copytree(finished_fleet.device("a"), tmp_path / "a")


@pytest.fixture
def serving_only(tmp_path):
    """An environment in which Python finds only what requirements/serving.txt installs."""
    listed = {"edgefl", *re.findall(r"^([\w-]+)==", SERVING.read_text(), re.M)}
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if module not in sys.stdlib_module_names
        and not listed & {owner.lower().replace("_", "-") for owner in owners}
    ]
    assert "torch" in hidden
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    )
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
