"""The two ways to run a prepared job: as a fleet, or as a baseline that sends nothing."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from edgefl.harness.brokers import KINDS, Broker
from edgefl.harness.fleet import Fleet, Record, code_of
from edgefl.harness.preparation import Prepared
from edgefl.harness.progress import Progress
from edgefl.seeds import derive_seed
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl_models.examples import load_examples
from edgefl_models.kit import Kit
from edgefl_models.weights import Weights, weights_sha256

BASELINE_SCORES = 5
MOST_SCORED_EXAMPLES = 1000


class Run(NamedTuple):
    """`records` hold the whole fleet's bytes; round 0 is the set-up."""

    kit: Kit
    models: list[Weights]
    device_hashes: list[str | None]
    weights_sha256: str
    records: dict[int, Record]


@contextmanager
def broker_url(choice: str) -> Iterator[str]:
    if choice in KINDS:
        with Broker(choice) as broker:
            yield broker.url
    else:
        Connection(parse_address(choice), "", (), lambda topic, payload: None).close()
        yield choice


def run_fleet(prepared: Prepared, broker: str, folder: Path, progress: Progress) -> Run:
    job, faults = prepared.job, prepared.job.simulate.faults
    data = {share.name: share.path for share in prepared.shares}
    with ExitStack() as stack:
        url = stack.enter_context(broker_url(broker))
        links = {}
        if faults.on_link or faults.away:
            from edgefl.harness.faulty_link import FaultyLink

            for name in data:
                link = FaultyLink(url, faults, derive_seed(job.seed, "link", name))
                links[name] = stack.enter_context(link)
        fleet = Fleet(
            folder,
            job,
            url,
            data,
            sample=prepared.train,
            validation=prepared.validation or prepared.test,
            routes={name: link.url for name, link in links.items()},
        )
        reached = -1

        def on_record(record: Record) -> None:
            nonlocal reached
            progress.on_record(record)
            if faults.away and record["round"] > reached:
                reached = record["round"]
                count = round(faults.away * len(links)) if reached < job.rounds else 0
                away = random.Random(derive_seed(job.seed, "away", reached)).sample([*links], count)
                for name, link in links.items():
                    link.cut() if name in away else link.restore()

        progress.say(f"Starting a gateway and {len(data)} devices on {parse_address(url)}")
        with fleet:
            load_examples(fleet.kit, prepared.test)  # a bad file must not cost the whole run
            fleet.wait(on_record)
    hashes: list[str | None] = [fleet.weights_sha256(name) for name in data]
    status = fleet.status()
    if status["refusal"]:
        progress.note(
            f"This is the last round's model. Its release was refused: {status['refusal']}."
        )
    return Run(fleet.kit, fleet.final_models(), hashes, status["weights_sha256"], fleet.records)


def run_baseline(prepared: Prepared, folder: Path, progress: Progress) -> Run:
    """`local` gives each device the steps it would take in the fleet; `central` takes them all."""
    from edgefl.kits import build_job_kit
    from edgefl_models.training.trainer import Trainer

    job, shares = prepared.job, prepared.shares
    kit = build_job_kit(folder / "kit", job, prepared.train)
    trainer = Trainer(kit, code=code_of(job))
    load_examples(kit, prepared.test)  # a bad file must not cost the whole run
    central = job.method == "central"
    files = {"central": prepared.train} if central else {s.name: s.path for s in shares}
    steps = job.train.steps * (len(shares) if central else 1)
    examples = {name: load_examples(kit, path, growing=True) for name, path in files.items()}
    scored_on = load_examples(kit, prepared.validation or prepared.test)
    models = dict.fromkeys(files, kit.initial_weights(job.seed))
    records = {}
    for number in range(1, job.rounds + 1):
        started, losses = time.monotonic(), []
        for name in files:
            models[name], loss = trainer.train(
                models[name],
                examples[name],
                seed=derive_seed(job.seed, name, number),
                progress=(number - 1) / job.rounds,
                steps=steps,
            )
            losses.append(loss)
        records[number] = record = {
            "round": number,
            "devices": len(files),
            "seconds": round(time.monotonic() - started, 3),
            "loss": sum(losses) / len(losses),
            "up_bytes": 0,
            "down_bytes": 0,
        }
        if number % -(-job.rounds // BASELINE_SCORES) == 0 or number == job.rounds:
            most = MOST_SCORED_EXAMPLES // min(len(models), 4)
            scores = [trainer.evaluate(m, scored_on, most=most).value for m in models.values()]
            record["score"] = sum(scores) / len(scores)
        progress.on_record(record)
    own = [weights_sha256(model).hex() for model in models.values()]
    hashes: list[str | None] = [None] * len(shares) if central else [*own]
    return Run(kit, list(models.values()), hashes, own[0], records)
