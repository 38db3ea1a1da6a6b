import os

import pytest

from deployment import Deployment, write_rows
from edgefl.harness.brokers import Broker, installed


@pytest.fixture
def broker_kind(request):
    """Mosquitto unless a test asks for another. A missing one fails in CI, and skips elsewhere."""
    kind = getattr(request, "param", "mosquitto" if installed("mosquitto") else "embedded")
    if not installed(kind) and not os.environ.get("CI"):
        pytest.skip(f"{kind} is not installed")
    return kind


@pytest.fixture
def broker(broker_kind):
    with Broker(broker_kind) as running:
        yield running


@pytest.fixture
def deployment(tmp_path, broker):
    with Deployment(tmp_path, broker.url) as fleet:
        yield fleet


@pytest.fixture
def rows_file(tmp_path):
    return write_rows(tmp_path / "rows.csv", 300, seed=99)
