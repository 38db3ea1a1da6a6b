"""How well whole fleets learn, and for how many bytes, beside their baselines."""

from functools import partial
from pathlib import Path
from statistics import fmean

from edgefl.bench import Figures
from edgefl.bench.reference_jobs import demo_job, figures_of, main_figures

UNCOMPRESSED = ("exchange.codec=none", "train.bits=32")
SEEDS = (0, 1, 2)
# KB up and down.
CURVES = {
    "intents-scratch": ((14, 24), (31, 51), (64, 104), (128, 208)),
    "intents-minilm": ((14, 14),),
}


def compared(ours: Figures, uncompressed: Figures) -> Figures:
    return {
        "score_difference": ours["score"] - uncompressed["score"],
        "times_fewer_bytes_up": uncompressed["up_bytes"] / ours["up_bytes"],
        "default": ours,
        "uncompressed": uncompressed,
    }


def _over_seeds(data_dir: Path | None, *changes: str) -> Figures:
    runs = [figures_of("intents-scratch", data_dir, f"seed={seed}", *changes) for seed in SEEDS]
    means = {
        key: fmean(run[key] for run in runs)
        for key, value in runs[0].items()
        if type(value) is float
    }
    return runs[0] | means | {"scores": [run["score"] for run in runs]}


def measure_demo() -> Figures:
    """Also what a release costs: the same run again, with one after every round."""
    changes = [f"round.release_every={every}" for every in (10**6, 1)]
    runs = [main_figures(demo_job(change), f"demo, {change}") for change in changes]
    rounds = demo_job().rounds
    extra = sum(runs[1][key] - runs[0][key] for key in ("up_bytes", "down_bytes"))
    return runs[0] | {"release_bytes": extra * rounds / (rounds - 1)}


def measure_intents(data_dir: Path | None) -> Figures:
    both = compared(_over_seeds(data_dir), _over_seeds(data_dir, *UNCOMPRESSED))
    return both | {"local": figures_of("intents-scratch", data_dir, "method=local")}


def measure_intents_moe(data_dir: Path | None) -> Figures:
    run = partial(figures_of, "intents-scratch", data_dir, "model.name=moe")
    return compared(run(), run(*UNCOMPRESSED)) | {"local": run("method=local")}


def measure_activity(data_dir: Path | None) -> Figures:
    figures = figures_of("activity", data_dir)
    return {"times_fewer_bytes_up": figures["float32_bytes"] / figures["up_bytes"], **figures}


def measure_minilm(data_dir: Path | None) -> Figures:
    return {
        f"{bits}_bits": figures_of("intents-minilm", data_dir, f"train.bits={bits}")
        for bits in (8, 4)
    }


def measure_curve(data_dir: Path | None) -> Figures:
    """Accuracy against bytes. `intents` and `minilm` measure the defaults."""
    return {
        name: {
            f"{up}/{down}": figures_of(
                name, data_dir, f"exchange.kb_up={up}", f"exchange.kb_down={down}"
            )
            for up, down in budgets
        }
        for name, budgets in CURVES.items()
    }


def _beside_baselines(name: str, data_dir: Path | None) -> Figures:
    methods = ("federated", "central", "local")
    return {method: figures_of(name, data_dir, f"method={method}") for method in methods}


def measure_sick(data_dir: Path | None) -> Figures:
    return _beside_baselines("sick", data_dir)


def measure_xquad(data_dir: Path | None) -> Figures:
    return _beside_baselines("xquad", data_dir)
