"""One step's loss and gradients in a pool, beside those of the model in one process."""

import tempfile
from pathlib import Path

from edgefl.harness.benchmarks.gradients import TOLERANCE, first_step, gaps_between
from edgefl.harness.benchmarks.pooled.site import LANGUAGE_JOB, TEXT
from edgefl.harness.benchmarks.reference_jobs import Figures
from edgefl.harness.benchmarks.workloads import copy_data
from edgefl.harness.table_pool import TablePool
from edgefl.job import Job
from edgefl.job_file import load_job
from edgefl.kits import build_job_kit
from edgefl_models.examples import Examples, load_examples
from edgefl_models.kit import Kit
from edgefl_models.training.trainer import Trainer

MODEL = "model.width=128 model.layers=2 model.experts=16 train.bits=32"


def measure_exactness(data_dir: Path | None) -> Figures:
    exact, rounded = (
        load_job(None, f"{LANGUAGE_JOB} {MODEL} pooled.bits={bits}".split()) for bits in (32, 8)
    )
    with tempfile.TemporaryDirectory(prefix="edgefl-") as name:
        source, text = copy_data(data_dir, TEXT, Path(name)), Path(name, "text.txt")
        kit = build_job_kit(Path(name, "kit"), exact, text)
        examples = load_examples(kit, text)
        found, in_8_bits = (differences(job, kit, examples, hosts=4) for job in (exact, rounded))
    return {"met": max(found.values()) <= TOLERANCE, **found, "8_bits": in_8_bits, "data": source}


def differences(job: Job, kit: Kit, examples: Examples, hosts: int) -> Figures:
    names = [f"host-{number}" for number in range(hosts)]
    pool = TablePool(job, kit.folder, names)
    experts, trainer = pool.device(names[0])
    experts.begin(1, set(names))
    weights = trainer.kit.initial_weights(job.seed)
    loss, ours = first_step(trainer, weights, examples, job.seed)
    ours |= pool.stacked(gradients=True)
    whole = first_step(Trainer(kit), kit.initial_weights(job.seed), examples, job.seed)
    return gaps_between((loss, ours), whole)
