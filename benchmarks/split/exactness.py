"""One step's loss and gradients across a cut, by way of the wire's bytes, beside the whole's."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.gradients import TOLERANCE, first_step, gaps_between
from edgefl.bench import Figures
from edgefl.bench.workloads import CLINC, INTENTS, MINILM, copied
from edgefl.job import Job
from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl.methods.split.call_server import answer
from edgefl.methods.split.copies import Copies, Start
from edgefl.methods.split.crossing import Crossing
from edgefl.methods.split.model.remote_part import RemotePart
from edgefl.methods.split.model.trainer import SplitTrainer
from edgefl.methods.split.records import Infer, Question, Response
from edgefl.methods.split.settings import SplitSettings
from edgefl.methods.split.turn import CalledPart
from edgefl.rounds.device_state import Train
from edgefl.training.packages import build_job_package
from edgefl.wire.messages import Call, Version
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.training.trainer import Trainer

SHAPES = ("head-body-tail", "head-tail")
EXACT = "method=split train.bits=32 data.max_tokens=32"
_SMALL = "data.inputs=text model.width=128 model.layers=4"
MODELS = {
    "encoder": f"data.task=masked-lm {_SMALL}",
    "decoder": f"data.task=causal-lm model.name=moe {_SMALL}",
    "minilm": f"{INTENTS} model.name={MINILM}",
}


def measure_exactness(data_dir: Path | None) -> Figures:
    found = {}
    with copied(data_dir, CLINC) as (folder, source):
        rows = folder / "train.csv"
        for model, settings in MODELS.items():
            job = load_job(None, f"{EXACT} {settings}".split())
            package = build_job_package(folder / model, job, rows)
            examples = load_examples(package, rows)
            for shape in SHAPES:
                cut = job.with_table(replace(SplitSettings.of(job), shape=shape))
                found[f"{model}, {shape}"] = differences(cut, package, examples)
        rounded = job.with_table(replace(SplitSettings.of(job), traffic="8-bit"))
        in_8_bits = differences(rounded, package, examples)
    worst = {
        key: float(np.max([each[key] for each in found.values()])) for key in ("loss", "gradients")
    }
    return {
        "met": all(gap <= TOLERANCE for gap in worst.values()),
        **worst,
        "models": found,
        "minilm_in_8_bits": in_8_bits,
        "data": source,
    }


def differences(job: Job, package: ModelPackage, examples: Examples) -> Figures:
    """Adapters start at zero, which hides half their gradients, so a few steps come first."""
    whole, crossing, base = Trainer(package), Crossing(job, package), Version(0, bytes(32))
    weights, _ = whole.train(package.initial_weights(0), examples, seed=0, progress=0, steps=2)
    copy = RemotePart(crossing.placement)
    copies = Copies(job, crossing, lambda: copy)
    copies.admit("device", Start(base, weights))

    def serve(question: Question) -> Response:
        assert not isinstance(question, Infer)
        return copies.serve("device", question)

    ends = SplitTrainer(package, SplitSettings.of(job).cut)
    ends.remote = remote = CalledPart(crossing, lambda request: answer(request, serve))
    remote.begin(Train(Call(base, b""), weights, {}), method_of(job).strategy(package))
    loss, ours = first_step(ends, weights, examples, job.seed)
    for name, tensor in copy.parts.trainable().items():
        if tensor.grad is not None:  # a tied tensor has a gradient on both sides
            ours[name] = ours.get(name, 0) + tensor.grad.numpy()
    return gaps_between((loss, ours), first_step(whole, weights, examples, job.seed))
