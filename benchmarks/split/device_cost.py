"""What training SmolLM2 costs the device program, with one layer at each end and unsplit."""

from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.measuring import cpu_seconds, peak_mb
from edgefl.bench.reference_jobs import UNMASKED, last_committed
from edgefl.bench.workloads import SHAKESPEARE, SMOLLM_JOB, copied
from edgefl.harness.brokers import Broker, preferred_kind
from edgefl.job.file import load_job
from edgefl.simulation.fleet import Fleet

MAX_CPU_SHARE = 0.4
SPLIT = "method=split split.head_layers=1 split.tail_layers=1"
WARM_UP, MEASURED = 1, 2  # rounds


def measure_device_cost(data_dir: Path | None) -> Figures:
    with copied(data_dir, SHAKESPEARE) as (folder, source):
        split = _cost(folder / "split", f"{SMOLLM_JOB} {SPLIT}", folder / "input.txt")
        unsplit = _cost(folder / "unsplit", SMOLLM_JOB, folder / "input.txt")
    cpu, memory = (split[key] / unsplit[key] for key in ("cpu_s_per_step", "peak_mb"))
    return {
        "met": cpu <= MAX_CPU_SHARE and memory < 1,
        "cpu_share": cpu,
        "memory_share": memory,
        "split": split,
        "unsplit": unsplit,
        "data": source,
    }


def _cost(folder: Path, settings: str, text: Path) -> Figures:
    """Over whole rounds, so sealing, MQTT and the update count too. No release falls in them."""
    job = load_job(None, [*settings.split(), "round.min_devices=1", UNMASKED])
    with (
        Broker(preferred_kind()) as broker,
        Fleet(folder, job, broker.url, {"device": text}, sample=text) as fleet,
    ):
        pid, used = fleet.workers[0].process.pid, []
        for number in (WARM_UP, WARM_UP + MEASURED):
            while last_committed(fleet) < number:
                fleet.poll(0.02)
            used.append(cpu_seconds(pid))
        record = fleet.records[WARM_UP + 1]
        return {
            "cpu_s_per_step": (used[1] - used[0]) / (MEASURED * job.train.steps),
            "peak_mb": peak_mb(pid),
            "setup_bytes": fleet.records[0]["down_bytes"],
            "bytes_per_step": (record["up_bytes"] + record["down_bytes"]) / job.train.steps,
            "loss": fleet.records[WARM_UP + MEASURED]["loss"],
        }
