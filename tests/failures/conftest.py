import pytest

from edgefl.harness.brokers import Broker
from edgefl.harness.faulty_link import FaultyLink
from failures.scene import Scene


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    with Scene(tmp_path_factory.mktemp("template"), "mqtt://127.0.0.1:1") as scene:
        scene.init()
    return scene.gateway


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, template):
    """The final weights when device "a" trains alone and nothing goes wrong."""
    with Broker() as broker, Scene(tmp_path_factory.mktemp("unbroken"), broker.url) as scene:
        scene.found(template)
        scene.enrol("a")
        scene.start_device("a")
        return scene.final_weights("a")


@pytest.fixture
def link(broker):
    with FaultyLink(broker.url) as running:
        yield running


@pytest.fixture
def scene(tmp_path, broker):
    with Scene(tmp_path, broker.url) as running:
        yield running
