"""What is learned: data, architectures, training, export and serving."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgefl_models.serving import Predictor

__all__ = ["Predictor"]

# ONNX Runtime would report to Microsoft, over a link that may be metered. It reads this on loading.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # On demand, so that importing the package does not load ONNX Runtime.
    if name == "Predictor":
        from edgefl_models.serving import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
