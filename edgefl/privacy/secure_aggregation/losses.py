"""A device's training loss as a whole number, so that it too is only ever seen in a sum."""

LARGEST_LOSS = 128


def _units(size: int) -> int:
    return (2**31 - 1) // (LARGEST_LOSS * size)


def whole_loss(loss: float, size: int) -> int:
    return round(max(-LARGEST_LOSS, min(LARGEST_LOSS, loss)) * _units(size))


def mean_loss(total: int, count: int, size: int) -> float:
    return total / (_units(size) * count)
