"""Fixtures for users' own tests. Every pytest run loads this, so it imports little."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from edgefl.harness.brokers import Broker
    from edgefl.harness.faulty_link import FaultyLink
    from edgefl.simulation.fleet import Fleet


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("edgefl").addoption(
        "--edgefl-broker",
        choices=("embedded", "mosquitto", "nats"),
        default="embedded",
        help="the broker behind the edgefl fixtures (default: embedded)",
    )


@pytest.fixture
def edgefl_broker(request: pytest.FixtureRequest) -> Iterator[Broker]:
    """A running MQTT broker. Choose its kind by indirect parametrization or --edgefl-broker."""
    from edgefl.harness.brokers import KINDS, Broker, installed

    kind = getattr(request, "param", request.config.getoption("--edgefl-broker"))
    if kind in KINDS and not installed(kind) and not os.environ.get("CI"):
        pytest.skip(f"the broker {kind} is not installed")
    with Broker(kind) as broker:
        yield broker


@pytest.fixture
def edgefl_link(edgefl_broker: Broker) -> Iterator[FaultyLink]:
    """A link to edgefl_broker that is sound until its `faults` are set or it is cut."""
    from edgefl.harness.faulty_link import FaultyLink

    with FaultyLink(edgefl_broker.url) as link:
        yield link


@pytest.fixture
def edgefl_fleet(
    edgefl_broker: Broker, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Fleet]]:
    """A function that starts a gateway and devices on edgefl_broker. They end with the test."""
    from edgefl.simulation.preparation import prepare
    from edgefl.simulation.simulator import simulation_job

    def start(
        job: Path | str | None = None,
        *,
        train: Path | str | None = None,
        overrides: Sequence[str] = (),
        link: FaultyLink | Mapping[str, FaultyLink] | None = None,
    ) -> Fleet:
        """Takes what `edgefl simulate` takes. `link` carries all devices, or those it names."""
        folder = tmp_path_factory.mktemp("edgefl-fleet")
        job_file, train_file = (Path(path) if path else None for path in (job, train))
        loaded = simulation_job(job_file, train_file, None, overrides)
        prepared = prepare(loaded, folder / "data", print)
        data = prepared.files
        links = link if isinstance(link, Mapping) else dict.fromkeys(data, link) if link else {}
        if unknown := sorted(links.keys() - data.keys()):
            pytest.fail(f"No device is called {unknown[0]}. The devices are {', '.join(data)}.")
        routes = {name: each.url for name, each in links.items()}
        return fleets.enter_context(prepared.fleet(folder, edgefl_broker.url, routes))

    with ExitStack() as fleets:
        yield start
