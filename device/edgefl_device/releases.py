"""Opens a release in a device's folder for predictions."""

from pathlib import Path

from edgefl_models.serving import Predictor
from edgefl_models.spec import SIDE_FILE


def open_release(bundle: Path, threads: int | None = None) -> Predictor:
    if not (bundle / SIDE_FILE).exists():
        return Predictor(bundle, threads=threads)
    # Imported late, to spare other jobs its memory.
    from edgefl.methods.split.predictor import SplitPredictor

    return SplitPredictor(bundle, threads=threads)
