"""What `edgefl bench` can measure. Each function returns one JSON object."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from edgefl_models.errors import EdgeflError

BENCHMARKS = {
    "demo": "learning:measure_demo",
    "intents": "learning:measure_intents",
    "intents-moe": "learning:measure_intents_moe",
    "activity": "learning:measure_activity",
    "minilm": "learning:measure_minilm",
    "curve": "learning:measure_curve",
    "sick": "learning:measure_sick",
    "xquad": "learning:measure_xquad",
    "translate": "language:measure_translate",
    "trustformer": "language:measure_trustformer",
    "shakespeare": "language:measure_shakespeare",
    "encode": "encoding:measure_encoding",
    "read": "reading:measure_reading",
    "train": "training:measure_training",
    "serve": "serving:measure_serving",
    "flower": "flower:measure_flower",
    "flower-round": "flower.bare_round:measure_round",
    "flower-intents": "flower.intents:measure_intents",
    "superlink-round": "flower.bare_round:measure_superlink_round",
    "slow-links": "flower.intents:measure_edgefl",
    "boards": "boards:measure_boards",
    "faults": "faults:measure_faults",
    "faults-kills": "faults.kills:measure_kills",
    "faults-power": "faults.power_cuts:measure_power_cuts",
    "faults-schedules": "faults.schedules:measure_schedules",
    "faults-away": "faults.learning:measure_absences",
    "faults-transfer": "faults.transfer:measure_transfer",
    "faults-async": "faults.learning:measure_asynchronous",
    "faults-endurance": "faults.endurance:measure_endurance",
    "faults-idle": "faults.idle:measure_idle",
    "scale": "scale.growth:measure_growth",
    "scale-regions": "scale.regions:measure_accuracy",
    "scale-nats": "scale.lost_node:measure_lost_node",
    "scale-root": "scale.regions:measure_traffic",
    "pooled": "pooled:measure_pooled",
    "pooled-exact": "pooled.exactness:measure_exactness",
    "pooled-learning": "pooled.learning:measure_learning",
    "pooled-memory": "pooled.memory:measure_memory",
    "pooled-kills": "pooled.kills:measure_kills",
    "pooled-audit": "pooled.audit:measure_audit",
    "split": "split:measure_split",
    "split-exact": "split.exactness:measure_exactness",
    "split-pretraining": "split.pretraining:measure_pretraining",
    "split-traffic": "split.traffic:measure_traffic",
    "split-kmeans": "split.traffic:measure_codes",
    "split-device": "split.device_cost:measure_device_cost",
    "split-audit": "split.audit:measure_audit",
    "one-shot": "one_shot:measure_one_shot",
    "one-shot-intents-0.1": "one_shot.intents:measure_strong_skew",
    "one-shot-intents-0.3": "one_shot.intents:measure_mild_skew",
    "one-shot-digits": "one_shot.gates:measure_digits",
    "one-shot-activity": "one_shot.gates:measure_activity",
    "privacy": "privacy:measure_privacy",
    "privacy-dropouts": "privacy.secure_sum:measure_dropouts",
    "privacy-secure": "privacy.secure_sum:measure_learning",
    "privacy-growth": "privacy.secure_sum:measure_growth",
    "privacy-records": "privacy.differential:measure_records",
    "privacy-devices": "privacy.differential:measure_devices",
    "privacy-bad": "privacy.bad_devices:measure_bad_devices",
    "privacy-audit": "privacy.audit:measure_audit",
}


def run_parts(prefix: str, data_dir: Path | None) -> dict[str, Any]:
    """A part that cannot run, for want of data or a program, leaves the others their results."""
    parts = {}
    for name in BENCHMARKS:
        if name.startswith(prefix):
            try:
                parts[name] = run_benchmark(name, data_dir)
            except EdgeflError as error:
                parts[name] = {"met": False, "error": str(error)}
    return {"met": all(part["met"] for part in parts.values()), "parts": parts}


def run_benchmark(name: str, data_dir: Path | None) -> dict[str, Any]:
    if name not in BENCHMARKS:
        raise EdgeflError(f'No benchmark is called "{name}". Choose from: {", ".join(BENCHMARKS)}.')
    if data_dir and not data_dir.is_dir():
        raise EdgeflError(f"{data_dir}: no such folder.")
    module, function = BENCHMARKS[name].split(":")
    measure = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    takes_data = "data_dir" in inspect.signature(measure).parameters
    return {"benchmark": name, **(measure(data_dir) if takes_data else measure())}
