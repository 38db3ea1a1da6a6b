"""Train one model across many small devices, while their data stays on them.

    report = edgefl.simulate("job.toml", settings={"rounds": 5}, out="run")
    edgefl.Predictor(report.bundle).predict([{"text": "lights out"}])

Each name is imported when it is first used, so `import edgefl` is quick and loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AuditReport",
    "Comparison",
    "Device",
    "EdgeflError",
    "Evaluation",
    "Gateway",
    "MLflow",
    "Predictor",
    "Report",
    "TensorBoard",
    "Tracker",
    "audit_job",
    "compare",
    "evaluate",
    "simulate",
]

if TYPE_CHECKING:
    from edgefl.api import (
        AuditReport,
        Comparison,
        Evaluation,
        Report,
        audit_job,
        compare,
        evaluate,
        simulate,
    )
    from edgefl.tracking import MLflow, TensorBoard, Tracker
    from edgefl_device.api import Device
    from edgefl_gateway.api import Gateway
    from edgefl_models.errors import EdgeflError
    from edgefl_models.serving import Predictor
else:  # hidden from type checkers, which would take any misspelt name for one of these
    _MODULES = dict.fromkeys(__all__, "edgefl.api") | {
        **dict.fromkeys(["MLflow", "TensorBoard", "Tracker"], "edgefl.tracking"),
        "Device": "edgefl_device.api",
        "Gateway": "edgefl_gateway.api",
        "EdgeflError": "edgefl_models.errors",
        "Predictor": "edgefl_models.serving",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
