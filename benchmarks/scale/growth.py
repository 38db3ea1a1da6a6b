"""How a round's time and the gateway's memory grow from 100 to 1,000 devices on Mosquitto."""

import resource
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.scale.replayed_fleet import ReplayedFleet
from edgefl.bench import Figures
from edgefl.bench.measuring import cpu_seconds, logged, peak_mb
from edgefl.bench.reference_jobs import JOBS, UNMASKED, follow, last_committed
from edgefl.bench.workloads import CLINC, copied
from edgefl.harness.brokers import Broker
from edgefl.job import Job
from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl.simulation.fleet import Fleet
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.weights import Weights, add

SIZES = (100, 1000)
ROUNDS = 7
MAX_TIME_RATIO = 12
MAX_MEMORY_RATIO = 1.3
RECORDINGS = 4
QUEUE = "max_queued_messages 20000"  # as `gateway init --mosquitto` writes
OPEN_FILES = 2048

EMULATED = (
    "The devices send recorded updates in place of training, and open each step without applying "
    "it. Keys, enrolment, sealing, connections, the broker and all of the gateway are real."
)


def measure_growth(data_dir: Path | None) -> Figures:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, OPEN_FILES), hard), hard))
    job = load_job(None, [*JOBS["intents-scratch"][1].split(), UNMASKED])  # as masks are used once
    with copied(data_dir, CLINC) as (folder, data):
        small, large = (time_fleet(job, folder / "train.csv", size, ROUNDS) for size in SIZES)
    time_ratio = large["round_s"] / small["round_s"]
    memory_ratio = large["gateway_peak_mb"] / small["gateway_peak_mb"]
    return {
        "met": time_ratio <= MAX_TIME_RATIO and memory_ratio <= MAX_MEMORY_RATIO,
        "round_time_growth": time_ratio,
        "gateway_memory_growth": memory_ratio,
        "emulated": EMULATED,
        "data": data,
        "fleets": [small, large],
    }


def time_fleet(job: Job, sample: Path, size: int, rounds: int) -> Figures:
    """The first round holds the devices' start, and is not timed. Nor is the last, released one."""
    job, folder = replace(job, rounds=rounds + 1), sample.parent / f"fleet-{size}"
    recordings = [sample.parent / f"update-{number % RECORDINGS}" for number in range(size)]
    with Broker("mosquitto", QUEUE) as broker, ExitStack() as stack:
        fleet = stack.push(ReplayedFleet(folder, job, broker.url, recordings, sample))
        fleet.create()
        if not recordings[0].exists():
            _record(job, fleet.package, sample, recordings[:RECORDINGS])
        fleet.start_gateway()
        fleet.start_replaying()
        return logged(f"{size} devices", _time_rounds(fleet, rounds))


def _record(job: Job, package: ModelPackage, sample: Path, files: Sequence[Path]) -> None:
    """One device's updates in successive rounds."""
    from edgefl_models.training.trainer import Trainer

    strategy, trainer = method_of(job).strategy(package), Trainer(package)
    weights, examples = strategy.first_weights(), load_examples(package, sample)
    residual: Weights = {}
    for seed, file in enumerate(files):
        first = strategy.device.model(weights, residual)
        trained, _ = trainer.train(first, examples, seed=seed, progress=0.0)
        payload, residual = strategy.device.update(weights, residual, trained, b"")
        weights = add(weights, strategy.up.decode(payload))
        file.write_bytes(payload)


def _time_rounds(fleet: Fleet, rounds: int) -> Figures:
    assert fleet.gateway
    pid, size, started = fleet.gateway.process.pid, len(fleet.names), time.monotonic()
    marks: list[tuple[float, float]] = []
    while len(marks) < rounds:
        follow(fleet, lambda: last_committed(fleet) > len(marks))
        marks.append((time.monotonic(), cpu_seconds(pid)))
    each = [round(later[0] - earlier[0], 3) for earlier, later in pairwise(marks)]
    whole = [fleet.records[number] for number in range(1, rounds)]
    return {
        "devices": size,
        "trainable_parameters": fleet.package.trainable_parameters,
        "updates_counted": [fleet.records[number]["devices"] for number in range(1, rounds + 1)],
        "enrolment_and_first_round_s": round(marks[0][0] - started, 1),
        "round_s": median(each),
        "each_round_s": each,
        "gateway_cpu_ms_per_update": 1000 * (marks[-1][1] - marks[0][1]) / len(each) / size,
        "gateway_peak_mb": peak_mb(pid),
        **{key: median(r[key] for r in whole) / size for key in ("up_bytes", "down_bytes")},
    }
