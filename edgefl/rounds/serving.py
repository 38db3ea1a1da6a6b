"""What a notice means for the release that a device serves, whichever job made that."""

from edgefl.wire.messages import CarriedOver, Notice


def carried_over_to_take(notice: Notice, last_number: int) -> CarriedOver | None:
    carried = notice.carried_over
    return carried if carried and carried.release.number > last_number else None


def must_stop_serving(notice: Notice, serves: int, *, takes_part: bool = True) -> bool:
    """A withdrawn release answers on only while another is on its way to take its place."""
    replaced = notice.carried_over or (takes_part and notice.release)
    return bool(serves) and notice.withdrawn == serves and not replaced
