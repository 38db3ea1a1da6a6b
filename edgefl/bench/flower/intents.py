"""Bytes and time until `intents-scratch` reaches an accuracy, set-up included.

edgefl runs all the way on slow links. Flower would take a quarter of an hour there, so its links
turn fast after two rounds, and its time is extended from those two.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.flower.apps.orders import Variant
from edgefl.bench.flower.flower_side import FLOWER_VERSION, FlowerSide, flower_programs
from edgefl.bench.flower.sides import EdgeflSide, Mark, Side, Workload, with_ratios
from edgefl.bench.measuring import logged
from edgefl.bench.reference_jobs import prepared_data, reference_job
from edgefl.bench.workloads import PACKAGE
from edgefl.harness.metered_link import LinkSpeed
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage, load_examples

JOB = "intents-scratch"
ACCURACY = 0.85
SLOW_LINK = LinkSpeed(bytes_per_s=125_000, delay_s=0.1)
MIN_BYTES_RATIO = 30
MIN_TIME_RATIO = 10
# All ten links must work at once, or a round would take twice as long.
VARIANTS = {
    "float32": Variant(calls_at_once=10),
    "float16": Variant(calls_at_once=10, dtype="float16"),
}

Scorer = Callable[[int], float]  # of a round


def measure_intents(data_dir: Path | None) -> Figures:
    reference_job(JOB, data_dir)  # missing data must not cost an installation
    flower_programs()
    ours = measure_edgefl(data_dir)
    theirs = {title: measure_variant(title, data_dir) for title in VARIANTS}
    return {"flower_version": FLOWER_VERSION} | compare(ours, theirs)


def measure_edgefl(data_dir: Path | None) -> Figures:
    """Needs no Flower."""
    with prepared_data(reference_job(JOB, data_dir)) as (prepared, scratch), ExitStack() as stack:
        side = EdgeflSide(Workload(prepared, SLOW_LINK), scratch / "edgefl", stack)
        package = side.fleet.package
        figures = run_until("edgefl", side.marks(), scorer(side, package, prepared.test), ACCURACY)
        return {"parameters": package.trainable_parameters} | figures


def measure_variant(title: str, data_dir: Path | None) -> Figures:
    from edgefl.training.packages import build_job_package

    with prepared_data(reference_job(JOB, data_dir)) as (prepared, scratch), ExitStack() as stack:
        package = build_job_package(scratch / PACKAGE, prepared.job, prepared.train)
        workload = Workload(prepared, SLOW_LINK)
        side = FlowerSide(workload, package, VARIANTS[title], scratch / "flower", stack)
        score, marks = scorer(side, package, prepared.test), side.marks()
        first, second = islice(marks, 2)
        side.change_speed(LinkSpeed())
        figures = run_until(f"Flower, {title}", chain([first, second], marks), score, ACCURACY)
    del figures["seconds"]
    return figures | extended(first, second, figures["rounds"])


def compare(ours: Figures, theirs: dict[str, Figures]) -> Figures:
    def ratios(figures: Figures) -> Figures:
        return {
            "bytes_ratio": figures["bytes"] / ours["bytes"],
            "time_ratio": figures["extended_seconds"] / ours["seconds"],
        }

    found = with_ratios(ours, theirs, ratios)
    met = found["bytes_ratio"] >= MIN_BYTES_RATIO and found["time_ratio"] >= MIN_TIME_RATIO
    return {"met": met, **found}


def extended(first: Mark, second: Mark, rounds: int) -> Figures:
    """Only the first round holds the start of the programs."""
    later_s = second.seconds - first.seconds
    return {
        "timed_rounds_s": [first.seconds, later_s],
        "extended_seconds": first.seconds + (rounds - 1) * later_s,
    }


def scorer(side: Side, package: ModelPackage, file: Path) -> Scorer:
    from edgefl_models.training.trainer import Trainer

    trainer, examples = Trainer(package), load_examples(package, file)
    return lambda number: trainer.evaluate(side.weights(number), examples).value


def run_until(title: str, marks: Iterable[Mark], score: Scorer, accuracy: float) -> Figures:
    """The figures of the first round that scores so. The side goes on while a round is scored."""
    scores = []
    for mark in marks:
        scores.append(score(mark.round))
        if scores[-1] >= accuracy:
            figures = {
                "rounds": mark.round,
                "bytes": mark.up_bytes + mark.down_bytes,
                "up_bytes": mark.up_bytes,
                "down_bytes": mark.down_bytes,
                "seconds": mark.seconds,
                "scores": [round(value, 4) for value in scores],
            }
            return logged(title, figures)
    raise EdgeflError(f"{title} never reached {accuracy}. Its best was {max(scores):.3f}.")
