"""A real fleet in which device "b" has a link that loses, repeats, reorders and corrupts."""

from contextlib import closing, contextmanager

from edgefl.harness.faults import Faults
from edgefl.harness.faulty_link import FaultyLink
from edgefl.simulation.fleet import Fleet
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection


@contextmanager
def fleet_over_a_bad_link(folder, job, broker, data, watch):
    """Yields the fleet, and each (topic, packet) that a subscriber to `watch` has seen so far."""
    faults, seen = Faults(lost=0.05, repeated=0.2, reordered=0.1, corrupted=0.03), []
    with (
        closing(Connection(parse_address(broker.url), "", [watch], lambda *got: seen.append(got))),
        FaultyLink(broker.url, faults, 1) as link,
        Fleet(
            folder / "fleet", job, broker.url, data, sample=data["a"], routes={"b": link.url}
        ) as fleet,
    ):
        yield fleet, seen
