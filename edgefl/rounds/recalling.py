"""What a restored gateway makes of the releases that devices remember from after its backup."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from edgefl.rounds.gateway_state import Releases
from edgefl.rounds.rollout import withdrawing
from edgefl.wire.messages import Release, read_release

# A device cannot prove its number, and must not be able to use them all up.
MAX_LOST_RELEASES = 10**6


class BackedUp(Struct, frozen=True):
    """The last release number in a backup, and what the fleet served then."""

    last_number: int
    served: Release | None

    @classmethod
    def of(cls, releases: Releases) -> "BackedUp":
        return cls(releases.last_number, served_release(releases))


def served_release(releases: Releases) -> Release | None:
    """The job's own, or else the one that it has carried over."""
    if releases.current:
        return read_release(releases.current)
    return releases.carried_over.release if releases.carried_over else None


def recalling(
    releases: Releases, backup: BackedUp, highest: int, withdrawn: Iterable[int]
) -> Releases:
    """Passes over the lost numbers. One that is in use again names another model, so it stands."""
    used_again = range(backup.last_number + 1, releases.last_number + 1)
    numbers = [number for number in withdrawn if number not in used_again]
    highest = min(highest, backup.last_number + MAX_LOST_RELEASES)
    last_number = max(releases.last_number, highest, *numbers)
    return replace(withdrawing(releases, *numbers), last_number=last_number)


def needs_rollback(releases: Releases, backup: BackedUp) -> bool:
    """Whether the fleet still serves the backup's model, though that was withdrawn since."""
    then, now = backup.served, served_release(releases)
    if not (then and now and then.number in releases.withdrawn):
        return False
    return replace(now, number=then.number) == then


def without_release(releases: Releases) -> Releases:
    """Withdraws what is served, where nothing can take its place."""
    if served := served_release(releases):
        releases = withdrawing(releases, served.number)
    return replace(releases, current=None, score=None, standards=(), carried_over=None)
