"""What training SmolLM2 costs the device program, with one layer at each end and unsplit."""

import os
import tempfile
from pathlib import Path

from edgefl.bench.memory import peak_mb
from edgefl.bench.reference_jobs import Figures
from edgefl.bench.workloads import SMOLLM, copy_data
from edgefl.harness.brokers import Broker, installed
from edgefl.job.file import load_job
from edgefl.simulation.fleet import Fleet

MAX_CPU_SHARE = 0.4
JOB = f"data.task=causal-lm data.max_tokens=128 train.batch=4 model.name={SMOLLM}"
SPLIT = "method=split split.head_layers=1 split.tail_layers=1"
WARM_UP, MEASURED = 1, 2  # rounds


def measure_device_cost(data_dir: Path | None) -> Figures:
    with tempfile.TemporaryDirectory(prefix="edgefl-") as name:
        folder = Path(name)
        source = copy_data(data_dir, {"text.txt": "tinyshakespeare/input.txt"}, folder)
        split = _cost(folder / "split", f"{JOB} {SPLIT}", folder / "text.txt")
        unsplit = _cost(folder / "unsplit", JOB, folder / "text.txt")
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
    job = load_job(None, [*settings.split(), "round.min_devices=1"])
    with (
        Broker("mosquitto" if installed("mosquitto") else "embedded") as broker,
        Fleet(folder, job, broker.url, {"device": text}, sample=text) as fleet,
    ):
        pid, used = fleet.workers[0].process.pid, []
        for number in (WARM_UP, WARM_UP + MEASURED):
            while not fleet.records.get(number, {}).get("devices"):
                fleet.poll(0.02)
            used.append(_cpu_s(pid))
        record = fleet.records[WARM_UP + 1]
        return {
            "cpu_s_per_step": (used[1] - used[0]) / (MEASURED * job.train.steps),
            "peak_mb": peak_mb(pid),
            "setup_bytes": fleet.records[0]["down_bytes"],
            "bytes_per_step": (record["up_bytes"] + record["down_bytes"]) / job.train.steps,
            "loss": fleet.records[WARM_UP + MEASURED]["loss"],
        }


def _cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
