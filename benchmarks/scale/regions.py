"""Three regions and a root beside one gateway: the score, and the root's traffic."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.scale.regional_fleet import RegionalFleet
from edgefl.bench import Figures
from edgefl.bench.measuring import logged
from edgefl.bench.reference_jobs import (
    UNMASKED,
    demo_job,
    main_figures,
    prepared_data,
    reference_job,
)
from edgefl.harness.brokers import Broker
from edgefl.job import Job
from edgefl.simulation.fleet import edgefl
from edgefl_models.serving import Predictor

REGIONS = ("north", "east", "south")
MAX_POINTS_LOST = 1.0
SIZES = (6, 60)
MAX_TRAFFIC_GROWTH = 1.05
# The demo's model is sent whole by default. This sparsifies it, as a larger one would be.
TOP_K = f"{UNMASKED} exchange.keep_up=0.04 exchange.keep_down=0.066"
PATIENCE_S = 3600.0


def measure_accuracy(data_dir: Path | None) -> Figures:
    """Without a data folder, on the demo's digits."""
    name = "intents-scratch" if data_dir else "demo"
    job = reference_job(name, data_dir) if data_dir else demo_job()
    with _under_a_root(job) as (fleet, test):
        edgefl("gateway", "export", fleet.gateway_folder, fleet.folder / "model", "--last-round")
        score = Predictor(fleet.folder / "model", threads=1).score_file(test).value
        regional = logged("three regions", {"onnx_score": score, **_traffic(fleet)})
    single = main_figures(job, "one gateway")
    points = 100 * (single["onnx_score"] - score)
    return {
        "met": points <= MAX_POINTS_LOST,
        "job": name,
        "points_lost": points,
        "three_regions": regional,
        "one_gateway": single,
    }


def measure_traffic() -> Figures:
    fleets = []
    for size in SIZES:
        job = demo_job(
            "rounds=6 train.steps=1 simulate.partition=iid", f"simulate.devices={size}", TOP_K
        )
        with _under_a_root(job) as (fleet, _):
            fleets.append(_traffic(fleet))
    small, large = (each["root_up_bytes"] + each["root_down_bytes"] for each in fleets)
    return {"met": large / small <= MAX_TRAFFIC_GROWTH, "growth": large / small, "fleets": fleets}


@contextmanager
def _under_a_root(job: Job) -> Iterator[tuple[RegionalFleet, Path]]:
    """Yields the fleet at the job's end, and the test file. Devices join the regions in turn."""
    with prepared_data(job) as (prepared, scratch), Broker("mosquitto") as broker:
        data = {share.name: share.path for share in prepared.shares}
        regions = {region: list(data)[i :: len(REGIONS)] for i, region in enumerate(REGIONS)}
        settings = replace(prepared.job.round, min_devices=None, quorum=len(REGIONS), regions=True)
        job, folder = replace(prepared.job, round=settings), scratch / "fleet"
        with RegionalFleet(folder, job, broker.url, data, regions, sample=prepared.train) as fleet:
            fleet.wait(timeout_s=PATIENCE_S)
            yield fleet, prepared.test


def _traffic(fleet: RegionalFleet) -> Figures:
    """For a round, at the root."""
    rounds = [record for number, record in fleet.records.items() if number]
    root = fleet.status()["weights_sha256"]
    return {
        "devices": len(fleet.names),
        "devices_with_the_roots_weights": sum(fleet.weights_sha256(n) == root for n in fleet.names),
        **{f"root_{key}": median(r[key] for r in rounds) for key in ("up_bytes", "down_bytes")},
    }
