"""One step's loss and gradients in a pool, beside those of the model in one process."""

from pathlib import Path

from benchmarks.gradients import TOLERANCE, first_step, gaps_between
from benchmarks.site import POOL_JOB
from edgefl.bench import Figures
from edgefl.bench.workloads import PACKAGE, SHAKESPEARE, copied
from edgefl.job import Job
from edgefl.job.file import load_job
from edgefl.methods.pooled_experts.in_process import InProcessPool
from edgefl.training.packages import build_job_package
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.training.trainer import Trainer

MODEL = "model.width=128 model.layers=2 model.experts=16 train.bits=32"


def measure_exactness(data_dir: Path | None) -> Figures:
    jobs = [load_job(None, f"{POOL_JOB} {MODEL} pooled.bits={bits}".split()) for bits in (32, 8)]
    with copied(data_dir, SHAKESPEARE) as (folder, source):
        package = build_job_package(folder / PACKAGE, jobs[0], text := folder / "input.txt")
        examples = load_examples(package, text)
        found, in_8_bits = (differences(job, package, examples, hosts=4) for job in jobs)
    met = all(gap <= TOLERANCE for gap in found.values())
    return {"met": met, **found, "8_bits": in_8_bits, "data": source}


def differences(job: Job, package: ModelPackage, examples: Examples, hosts: int) -> Figures:
    names = [f"host-{number}" for number in range(hosts)]
    pool = InProcessPool(job, package.folder, names)
    experts, trainer = pool.device(names[0])
    experts.begin(1, set(names))
    weights = trainer.package.initial_weights(job.seed)
    loss, ours = first_step(trainer, weights, examples, job.seed)
    ours |= pool.stacked(gradients=True)
    whole = first_step(Trainer(package), package.initial_weights(job.seed), examples, job.seed)
    return gaps_between((loss, ours), whole)
