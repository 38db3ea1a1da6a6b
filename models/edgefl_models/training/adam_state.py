"""The names under which Adam's state is kept beside the weights. Needs no torch."""

from edgefl_models.weights import Shapes

# Before a parameter's name: for its weights, Adam's two moments, and its count of steps.
STATE_PREFIXES = ("", "mean/", "square/", "steps/")


def state_shapes(shapes: Shapes) -> Shapes:
    return {
        prefix + name: () if prefix == STATE_PREFIXES[-1] else shape
        for name, shape in shapes.items()
        for prefix in STATE_PREFIXES
    }
