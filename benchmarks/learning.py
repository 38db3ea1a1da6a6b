"""How well whole fleets learn, and for how many bytes, beside their baselines."""

from functools import partial
from pathlib import Path
from statistics import fmean

from edgefl.bench import Figures
from edgefl.bench.reference_jobs import demo_job, figures_of, main_figures, reference_job

UNMASKED = "privacy.secure_sum=false"
UNCOMPRESSED = (UNMASKED, "exchange.codec=none", "train.bits=32")
SEEDS = (0, 1, 2)
# KB up and down.
BUDGETS = ((8, 14), (14, 24), (24, 40), (48, 80))


def compared(ours: Figures, uncompressed: Figures) -> Figures:
    return {
        "score_difference": ours["score"] - uncompressed["score"],
        "times_fewer_bytes_up": uncompressed["up_bytes"] / ours["up_bytes"],
        "default": ours,
        "uncompressed": uncompressed,
    }


def against_target(figures: Figures, least_score: float, most_kb: float) -> Figures:
    """The limit holds each way."""
    fits = max(figures["up_bytes"], figures["down_bytes"]) <= 1000 * most_kb
    return {"met": fits and figures["score"] >= least_score}


def _over_seeds(name: str, data_dir: Path | None, *changes: str) -> Figures:
    runs = [figures_of(name, data_dir, f"seed={seed}", *changes) for seed in SEEDS]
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
    run = partial(_over_seeds, "intents-scratch", data_dir)
    ours, local = run(), figures_of("intents-scratch", data_dir, "method=local")
    others = {"unmasked": run(UNMASKED), "local": local}
    return against_target(ours, 0.88, 80) | compared(ours, run(*UNCOMPRESSED)) | others


def measure_intents_moe(data_dir: Path | None) -> Figures:
    run = partial(figures_of, "intents-scratch", data_dir, "model.name=moe")
    others = {"unmasked": run(UNMASKED), "local": run("method=local")}
    return compared(run(), run(*UNCOMPRESSED)) | others


def measure_activity(data_dir: Path | None) -> Figures:
    run = partial(_over_seeds, "activity", data_dir)
    ours = run()
    return against_target(ours, 0.955, 30) | {"default": ours, "unmasked": run(UNMASKED)}


def measure_minilm(data_dir: Path | None) -> Figures:
    run = partial(_over_seeds, "intents-minilm", data_dir)
    ours, coarser = run(), figures_of("intents-minilm", data_dir, "train.bits=4")
    others = {"4_bits": coarser, "unmasked": run(UNMASKED)}
    return against_target(ours, 0.935, 80) | {"default": ours} | others


def measure_curve(data_dir: Path | None) -> Figures:
    """Accuracy against bytes without masks, on validation data. Its knee is the default."""
    validation = reference_job("intents-scratch", data_dir).data.validation
    run = partial(figures_of, "intents-scratch", data_dir, UNMASKED, f"data.test={validation}")
    return {
        f"{up}/{down}": run(f"exchange.kb_up={up}", f"exchange.kb_down={down}")
        for up, down in BUDGETS
    }


def _beside_baselines(name: str, data_dir: Path | None) -> Figures:
    methods = ("federated", "central", "local")
    return {method: figures_of(name, data_dir, f"method={method}") for method in methods}


def measure_sick(data_dir: Path | None) -> Figures:
    return _beside_baselines("sick", data_dir)


def measure_xquad(data_dir: Path | None) -> Figures:
    return _beside_baselines("xquad", data_dir)
