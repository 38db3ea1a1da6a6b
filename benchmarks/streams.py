"""`device serve --mqtt` on one core, under a steady stream of many series."""

import csv
import os
import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.site import Site, require_program
from edgefl.bench import Figures
from edgefl.bench.measuring import cpu_seconds, peak_mb, scratch_folder
from edgefl.harness.brokers import Broker
from edgefl.simulation.fleet import EDGEFL
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl_device.api import Device

SERIES, COLUMNS, NORMAL_ROWS = 100, 8, 300
DEVICE = "plant"
JOB = (
    "rounds=1 data.task=anomaly data.time=time data.group=pump round.quorum=1 "
    "privacy.secure_sum=false"
)
MAX_MB = 150
PATIENCE_S = 10.0

Reading = dict[str, object]


def pump_rows(pump: int, count: int) -> list[Reading]:
    """Waves and noise around an operating point of its own."""
    random = np.random.default_rng(pump)
    levels, phases = random.uniform(10, 100, COLUMNS), random.uniform(0, 6, COLUMNS)
    noise = np.random.default_rng([pump, 1]).normal(0, 0.2, (count, COLUMNS))
    values = (levels + np.sin(np.arange(count)[:, None] / 9 + phases) + noise).round(3)
    names = [f"sensor_{number}" for number in range(COLUMNS)]
    return [
        {"time": 1709251200 + row, "pump": f"p{pump}", **dict(zip(names, cells, strict=True))}
        for row, cells in enumerate(values.tolist())
    ]


def _save(path: Path, rows: list[Reading]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def _train(site: Site, logs: list[list[Reading]]) -> None:
    """One round gives a release of the default size, and each series' scaling."""
    site.data = {DEVICE: _save(site.folder / "normal.csv", [row for log in logs for row in log])}
    site.create(JOB, _save(site.folder / "sample.csv", logs[0]))
    site.start_all()
    site.wait(lambda: Device(site.folder / DEVICE).status()["done"], every_s=0.5)
    for child in site.running.values():
        child.kill()
    site.running.clear()


def measure_stream(rate: int = 1000, seconds: float = 15) -> Figures:
    """`core_share` is the server's CPU time over the stream's length: below 1, it keeps up."""
    require_program("taskset", "util-linux")
    count = int(rate * seconds) // SERIES
    logs = [pump_rows(pump, NORMAL_ROWS + count) for pump in range(SERIES)]
    live = [log[NORMAL_ROWS:] for log in logs]
    messages = [
        (f"plant/{log[row]['pump']}", msgspec.json.encode(log[row]))
        for row in range(count)
        for log in live
    ]
    sent: list[float] = []
    heard: list[tuple[float, bytes]] = []
    with scratch_folder() as folder, Broker("mosquitto") as broker, Site(folder, broker) as site:
        _train(site, [log[:NORMAL_ROWS] for log in logs])
        core, topics = max(os.sched_getaffinity(0)), ["--read", "plant/+", "--write", "answers"]
        serve = [*EDGEFL, "device", "serve", folder / DEVICE, "--mqtt", broker.url, *topics]
        server = site.launch("serve", ["taskset", "-c", core, *serve])
        site.wait(lambda: "reading plant" in server.log.read_text())
        pid, address = server.process.pid, parse_address(broker.url)

        def hear(_: str, payload: bytes) -> None:
            heard.append((time.monotonic(), payload))

        with closing(Connection(address, "", ["answers"], hear)) as application:
            start, cpu_before = time.monotonic(), cpu_seconds(pid)
            for number, message in enumerate(messages):
                if (early := start + number / rate - time.monotonic()) > 0.002:
                    time.sleep(early)
                sent.append(time.monotonic())
                application.publish(*message)
            while len(heard) < len(messages) and time.monotonic() < sent[-1] + PATIENCE_S:
                time.sleep(0.01)
        cpu_s, peak = cpu_seconds(pid) - cpu_before, peak_mb(pid)
        has_torch = "libtorch" in Path(f"/proc/{pid}/maps").read_text()
        answers = [msgspec.json.decode(payload) for _, payload in heard]
        predictor, differing = Device(folder / DEVICE).predictor(), 0
        for log in live:
            topic = f"plant/{log[0]['pump']}"
            got = {each["row"]: each for each in answers if each["topic"] == topic}
            filed = predictor.predict_file(_save(folder / "log.csv", log))
            differing += sum(got.get(each["row"]) != each | {"topic": topic} for each in filed)
    places = [each["row"] * SERIES + int(each["topic"].removeprefix("plant/p")) for each in answers]
    delays = [at - sent[place] for (at, _), place in zip(heard, places, strict=True)]
    lost, rows_per_s = len(messages) - len(set(places)), len(heard) / (heard[-1][0] - start)
    keeps_up = not lost and rows_per_s > 0.99 * rate  # the last answer comes after the last row
    return {
        "met": keeps_up and not differing and peak <= MAX_MB and not has_torch,
        "series": SERIES,
        "rows": len(messages),
        "lost": lost,
        "rows_per_s": rows_per_s,
        "core_share": cpu_s / seconds,
        "median_delay_ms": 1000 * float(np.median(delays)),
        "longest_delay_ms": 1000 * max(delays),
        "peak_mb": peak,
        "torch_loaded": has_torch,
        "differing_from_file": differing,
    }
