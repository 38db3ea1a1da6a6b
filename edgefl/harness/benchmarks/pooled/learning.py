"""What a pool learns, beside each device alone and all the data in one place."""

from pathlib import Path

from edgefl.harness.benchmarks.reference_jobs import Figures, figures_of

POOLED = "method=pooled-experts"
AIM = 1.03
RUNS = {
    "pooled": (POOLED,),
    "relay": (POOLED, "pooled.backbone=relay"),
    "local": ("method=local",),
    "central": ("method=central",),
}


def measure_learning(data_dir: Path | None) -> Figures:
    """`met` is for the default, in which every backbone stays on its device."""
    runs = {name: figures_of("shakespeare-moe", data_dir, *each) for name, each in RUNS.items()}
    ratios = {name: runs[name]["score"] / runs["central"]["score"] for name in RUNS}
    return {
        "met": runs["pooled"]["score"] < runs["local"]["score"],
        "within_3%_of_central": {name: ratios[name] <= AIM for name in ("pooled", "relay")},
        "ratio_to_central": ratios,
        **runs,
    }
