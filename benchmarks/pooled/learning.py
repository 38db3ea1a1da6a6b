"""What a pool learns, beside each device alone and all the data in one place."""

from functools import partial
from pathlib import Path
from statistics import fmean

from edgefl.bench import Figures
from edgefl.bench.reference_jobs import figures_of, prepared_data, reference_job
from edgefl.bench.workloads import PACKAGE
from edgefl.job import Job
from edgefl.seeds import derive_seed
from edgefl.training.packages import build_job_package
from edgefl_models.package import load_examples
from edgefl_models.training.local_update import LocalRound, LocalUpdate
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights

JOB, POOLED = "shakespeare-moe", "method=pooled-experts"
AIM = 1.03
POOLS = {"pooled": (POOLED,), "relay": (POOLED, "pooled.backbone=relay")}


def measure_learning(data_dir: Path | None) -> Figures:
    """`met` is for the default, in which every backbone stays on its device.

    A pool keeps Adam's state, and the baselines of `simulate` do not. So each is also run with it.
    """
    runs = {name: figures_of(JOB, data_dir, *changes) for name, changes in POOLS.items()}
    for baseline in ("local", "central"):
        runs[baseline] = figures_of(JOB, data_dir, f"method={baseline}")
        job = reference_job(JOB, data_dir, f"method={baseline}")
        runs[f"{baseline}_adam_kept"] = with_adam_kept(job)
    loss = {name: run["score"] for name, run in runs.items()}
    by_device = [runs[name]["device_scores"] for name in ("pooled", "local", "local_adam_kept")]
    return {
        "met": all(pooled < min(alone) for pooled, *alone in zip(*by_device, strict=True)),
        **{
            f"within_3%_of_{central}": {name: loss[name] <= AIM * loss[central] for name in POOLS}
            for central in ("central", "central_adam_kept")
        },
        "loss": loss,
        **runs,
    }


class _AdamKept(LocalUpdate):
    def result(self, local: LocalRound) -> Weights:
        return local.optimizer.state()


def with_adam_kept(job: Job) -> Figures:
    with prepared_data(job) as (prepared, folder):
        package = build_job_package(folder / PACKAGE, prepared.job, prepared.train)
        files = {share.name: share.path for share in prepared.shares}
        steps, trainer, scores = job.train.steps, Trainer(package), []
        if job.method == "central":
            files, steps = {"central": prepared.train}, steps * len(files)
        train = partial(trainer.train, steps=steps, local_update=_AdamKept())
        for name, path in files.items():
            state, examples = package.initial_weights(job.seed), load_examples(package, path)
            for done in range(job.rounds):
                seed, progress = derive_seed(job.seed, name, done + 1), job.progress(done)
                state, _ = train(state, examples, seed=seed, progress=progress)
            scores.append(trainer.evaluate(state, load_examples(package, prepared.test)).value)
    return {"score": fmean(scores), "device_scores": scores}
