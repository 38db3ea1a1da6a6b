"""A round without training: 10 devices and 10 million parameters on loopback, state synced.

edgefl's devices do all else that they ever do: they encode, seal, and sync their residuals.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from edgefl.bench.flower.apps.orders import Variant
from edgefl.bench.flower.edgefl_side import EdgeflSide
from edgefl.bench.flower.environment import FLOWER_VERSION, flower_programs
from edgefl.bench.flower.flower_side import FlowerSide
from edgefl.bench.flower.side import Contest, Side
from edgefl.bench.sides import Figures
from edgefl.simulation.preparation import prepare
from edgefl.simulation.simulator import simulation_job

MIN_SPEED_RATIO = 3
MAX_MEMORY_RATIO = 0.25
ROUNDS = 6
SUPERLINK_ROUNDS = 3

# Each device has a process to itself. The job outlasts the timing, so no release falls into it.
SETTINGS = (
    *("model.name=transformer", "model.width=456", "model.layers=4", "model.heads=4"),
    *("simulate.devices=10", "simulate.workers=10", f"rounds={ROUNDS + 1}"),
)
VARIANTS = {"float32": Variant(), "float16": Variant(dtype="float16")}


def measure_round() -> Figures:
    return _measure(VARIANTS, ROUNDS)


def measure_superlink_round() -> Figures:
    """Apart, as this runtime takes many seconds for even a tiny model's round."""
    return _measure({"float32": Variant(runtime="superlink")}, SUPERLINK_ROUNDS)


def _measure(variants: dict[str, Variant], their_rounds: int) -> Figures:
    flower_programs()
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as name:
        scratch = Path(name)
        contest = bare_contest(scratch / "data", SETTINGS)
        with ExitStack() as stack:
            side = EdgeflSide(contest, scratch / "edgefl", stack)
            ours, package = time_rounds("edgefl", side, ROUNDS), side.fleet.package
            side.finish()
            ours["peak_mb_with_a_release"] = side.server_peak_mb()
        theirs = {}
        for title, variant in variants.items():
            with tempfile.TemporaryDirectory(dir=scratch) as folder, ExitStack() as stack:
                peer = FlowerSide(contest, package, variant, Path(folder), stack)
                theirs[title] = time_rounds(f"Flower, {title}", peer, their_rounds)
    work = {"flower_version": FLOWER_VERSION, "parameters": package.trainable_parameters}
    return work | compare(ours, theirs)


def bare_contest(folder: Path, settings: Sequence[str]) -> Contest:
    job = simulation_job(None, None, None, settings)
    return Contest(prepare(job, folder, lambda _: None), line=None, trains=False)


def time_rounds(title: str, side: Side, rounds: int) -> Figures:
    """The first round holds the start of the programs, and is left out."""
    marks = list(islice(side.marks(), rounds))
    each = [round(later.seconds - earlier.seconds, 3) for earlier, later in pairwise(marks)]
    figures = {"round_s": median(each), "peak_mb": side.server_peak_mb(), "each_round_s": each}
    print(f"{title}: {figures}", file=sys.stderr, flush=True)
    return figures


def compare(ours: Figures, theirs: dict[str, Figures]) -> Figures:
    """The headline ratios are to float32."""
    ratios = {
        title: {
            "speed_ratio": figures["round_s"] / ours["round_s"],
            "memory_ratio": ours["peak_mb"] / figures["peak_mb"],
        }
        for title, figures in theirs.items()
    }
    speed, memory = ratios["float32"]["speed_ratio"], ratios["float32"]["memory_ratio"]
    return {
        "met": speed >= MIN_SPEED_RATIO and memory <= MAX_MEMORY_RATIO,
        "speed_ratio": speed,
        "memory_ratio": memory,
        "ours": ours,
        "theirs": {title: ratios[title] | theirs[title] for title in theirs},
    }
