"""`simulate`: from a job to a bundle and a report."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from msgspec import structs

from edgefl.arguments import check_output
from edgefl.console import given_broker
from edgefl.harness.brokers import KINDS
from edgefl.job import BASELINES, Job, JobDict
from edgefl.job.file import Overrides, load_job
from edgefl.methods import method_of
from edgefl.reports import REPORT_FORMAT
from edgefl.reports.report import render_report
from edgefl.simulation.fleet import Record
from edgefl.simulation.preparation import DEMO_JOB, Prepared, prepare
from edgefl.simulation.progress import Progress, per_device
from edgefl.simulation.runs import Run, run_baseline, run_fleet
from edgefl.storage.exporting import check_replaceable, new_bundle
from edgefl.transport.address import parse_address
from edgefl_models.architectures import code_file
from edgefl_models.bundle import write_bundle
from edgefl_models.data import Share
from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file
from edgefl_models.package import load_examples
from edgefl_models.scores import Score
from edgefl_models.serving import Predictor
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks.metrics import left_out_lines, score_warnings

SERVED_GAP = 0.05  # more than rounding explains


def simulation_job(
    source: Path | Mapping[str, Any] | None,
    train: Path | None,
    test: Path | None,
    overrides: Overrides,
) -> Job:
    """Without a job or training data, the demo."""
    job = load_job(source, overrides)
    if not (train or job.data.train):
        if source:
            name = source if isinstance(source, Path) else "The job"
            raise EdgeflError(f"{name} names no training data. Set data.train, or give --train.")
        job = load_job(DEMO_JOB, overrides)
    given = {key: str(file.absolute()) for key, file in (("train", train), ("test", test)) if file}
    return structs.replace(job, data=structs.replace(job.data, **given))


@contextmanager
def keeping_torch_state() -> Iterator[None]:
    """A trainer sets torch's thread count and seed, which a caller's own models rely on."""
    import torch

    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)


def run_simulation(
    job: Job,
    broker: str,
    out: Path,
    progress: Progress,
    data_names: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Writes model/, report.json and report.html into `out`, and nothing if the run fails.

    `data_names` are what the report calls `train` or `test`, where the file is temporary.
    """
    started = time.monotonic()
    broker = broker if broker in KINDS else given_broker(broker)
    shown_broker = broker if broker in KINDS else str(parse_address(broker))
    check_output(out)
    check_replaceable(out / "model")
    with tempfile.TemporaryDirectory(prefix="edgefl-") as name:
        scratch = Path(name)
        prepared = prepare(job, scratch / "data", progress.note)
        _tell_of_data(prepared, progress)
        if job.method in BASELINES:
            with keeping_torch_state():
                run = run_baseline(prepared, scratch, progress)
        else:
            run = run_fleet(prepared, broker, scratch / "fleet", progress)
        progress.pass_on(len(prepared.shares), up_to=max(run.records))
        progress.say("Scoring the final model")
        scores, served = _score(run, prepared, scratch / "bundle", progress)
        with new_bundle(out / "model", beside=("report.json", "report.html")) as bundle:
            write_bundle(run.package, run.models[0], bundle, link=False)
    report: dict[str, Any] = _report(prepared, run, scores) | {
        "onnx_score": served.value,
        "baseline_score": served.baseline,
        "recall": served.recalls,
        "broker": None if job.method in BASELINES else shown_broker,
        "seconds": round(time.monotonic() - started, 1),
        "bundle_bytes": sum(file.stat().st_size for file in (out / "model").iterdir()),
        "notes": progress.notes,
        "warnings": progress.warnings,
    }
    report["job"]["data"].update(data_names or {})
    write_file(out / "report.json", msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    write_file(out / "report.html", render_report(report).encode())
    return report


def _tell_of_data(prepared: Prepared, progress: Progress) -> None:
    if prepared.job.privacy.epsilon is None:
        for warning in prepared.warnings:
            progress.warn(warning)
        if prepared.sample == prepared.train:
            progress.notes.append(
                "Labels, vocabulary and scaling come from the training file. A deployment takes "
                "them from a sample that the operator owns."
            )
        return
    for warning in prepared.warnings:  # which may quote a cell
        progress.say(f"Warning: {warning}")
    if count := len(prepared.warnings):
        progress.warn(
            f"Under an epsilon, the report leaves out {count} warning(s) about the training file. "
            "`edgefl inspect` shows them."
        )
    progress.note(
        "Epsilon covers the training rows. It does not cover the choice of columns, nor the rows "
        "that are scored."
    )
    if prepared.sample is None and not prepared.job.model.start_from:
        unread = "" if prepared.job.model.pretrained else ", text is read byte by byte"
        progress.note(
            f"So labels come from the scored rows{unread}, and numbers are not scaled. Set "
            "simulate.sample to a file that may be public, and the model can learn more."
        )


@keeping_torch_state()
def _score(
    run: Run, prepared: Prepared, bundle: Path, progress: Progress
) -> tuple[list[Score], Score]:
    """Each model's score in torch, and the mean of their bundles' scores."""
    from edgefl_models.training.trainer import Trainer

    trainer = Trainer(run.package, code=code_file(prepared.job.model.name))
    examples = load_examples(run.package, prepared.test)
    if len(run.models) > 1:
        progress.note("Each device has its own model. Scores are means; the bundle is the first's.")
    served = []
    for model in run.models:
        bundle.mkdir()
        write_bundle(run.package, model, bundle)
        served.append(Predictor(bundle, threads=1).score_file(prepared.test))
        shutil.rmtree(bundle)
    evaluate = method_of(run.job).evaluate
    scores = [evaluate(trainer, model, examples, progress.note) for model in run.models]
    scores = [score.by(served[0].metric) for score in scores]
    mean, served_mean = _mean(scores), _mean(served)
    warnings = score_warnings(served_mean)
    for line in left_out_lines(served_mean).values():
        if line not in warnings:
            progress.note(line)
    if not math.isclose(mean.value, served_mean.value, rel_tol=SERVED_GAP, abs_tol=SERVED_GAP):
        warnings.append(
            f"The bundle scores {served_mean.value:.4f}, and the model as it was trained "
            f"{mean.value:.4f}. The first is what devices serve."
        )
    for warning in warnings:
        progress.warn(warning)
    return scores, served_mean


def _mean(scores: list[Score]) -> Score:
    """Of several models, on the same examples."""
    first = scores[0]
    return structs.replace(
        first,
        value=fmean(score.value for score in scores),
        others={key: fmean(score.others[key] for score in scores) for key in first.others},
        recalls={key: fmean(score.recalls[key] for score in scores) for key in first.recalls},
    )


def _holdings(share: Share, job: Job) -> Record:
    """No epsilon covers a count."""
    if job.privacy.epsilon is not None:
        return {"rows": None, "labels": {}}
    return {"rows": share.rows, "labels": share.labels}


def _spending(run: Run, device: str) -> Record:
    if account := run.accounts.get(device):
        return {"epsilon": account.spent, "charges": msgspec.to_builtins(account.charges)}
    return {} if run.epsilon is None else {"epsilon": run.epsilon}


def _report(prepared: Prepared, run: Run, scores: list[Score]) -> dict[str, Any]:
    job, spec, devices = run.job, run.package.spec, len(prepared.shares)
    records = {number: per_device(record, devices) for number, record in run.records.items()}
    setup = records.pop(0, {"up_bytes": 0, "down_bytes": 0})
    rounds, mean = [records[number] for number in sorted(records)], _mean(scores)
    return {
        "format": REPORT_FORMAT,
        "method": job.method,
        "metric": scores[0].metric,
        "score": mean.value,
        "device_scores": [score.value for score in scores] if len(scores) > 1 else [],
        "other_scores": mean.others,
        "trainable_parameters": run.package.trainable_parameters,
        "float32_bytes": 4 * run.package.trainable_parameters,
        "up_bytes": fmean(record["up_bytes"] for record in rounds),
        "down_bytes": fmean(record["down_bytes"] for record in rounds),
        "setup_bytes": setup["down_bytes"],
        "setup_up_bytes": setup["up_bytes"],
        "weights_sha256": run.weights_sha256,
        "secure_sum": bool(job.privacy.secure_sum) and job.method not in BASELINES,
        "epsilon": run.epsilon,
        "curve_data": "validation" if prepared.validation else "test",
        "rounds": rounds,
        "mixture": run.mixture,
        "traffic_note": method_of(job).traffic_note,
        "expert_shares": scores[0].expert_shares,
        "devices": [
            {"name": share.name, "weights_sha256": own}
            | _holdings(share, job)
            | _spending(run, share.name)
            for share, own in zip(prepared.shares, run.device_hashes, strict=True)
        ],
        "job": msgspec.json.decode(msgspec.json.encode(_as_trained(job, spec))),
    }


def _as_trained(job: Job, spec: ModelSpec) -> JobDict:
    """With the [train] keys that the model's architecture chose."""
    train = structs.replace(job.train, **structs.asdict(spec.train))
    return structs.replace(job, train=train).to_table()
