"""A fleet of ten adapts MiniLM in one upload each, and its mixture is served."""

import tempfile
import time
from pathlib import Path
from statistics import median

from edgefl.bench.reference_jobs import Figures, reference_job, simulated
from edgefl.job import Job
from edgefl_models.bundle import write_bundle
from edgefl_models.data import read_table
from edgefl_models.mixture_layout import EXPERTS, part
from edgefl_models.package import ModelPackage
from edgefl_models.serving import Predictor
from edgefl_models.spec import WEIGHTS_FILE
from edgefl_models.weights_file import read_weights

MIN_ACCURACY = 0.92
MAX_UP_BYTES = 250_000
MAX_TIMES_SLOWER = 3.5
MAX_TIMES_LARGER = 1.5
QUERIES = 200
PASSES = 7


def measure_strong_skew(data_dir: Path | None) -> Figures:
    return _measure(data_dir, 0.1)


def measure_mild_skew(data_dir: Path | None) -> Figures:
    return _measure(data_dir, 0.3)


def _measure(data_dir: Path | None, alpha: float) -> Figures:
    changes = "method=one-shot", f"simulate.partition=dirichlet:{alpha}"
    job = reference_job("intents-minilm", data_dir, *changes)
    with simulated(job, " ".join(changes)) as (figures, bundle):
        serving = beside_one_expert(job, bundle)
    learns = min(figures["score"], figures["onnx_score"]) >= MIN_ACCURACY
    met = learns and figures["up_bytes"] <= MAX_UP_BYTES and serving["met"]
    return {"met": met, **figures, "serving": serving}


def beside_one_expert(job: Job, mixture: Path) -> Figures:
    """From a text to its label, one query at a time on one thread. The two take turns."""
    from edgefl.training.packages import build_job_package

    assert job.data.train and job.data.test
    texts = list(read_table(Path(job.data.test), text=("text",)).text["text"])
    queries = [{"text": text} for text in texts[:: max(1, len(texts) // QUERIES)]]
    experts = part(
        read_weights(mixture / WEIGHTS_FILE, ModelPackage(mixture).spec.parameters), EXPERTS
    )
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as name:
        package, single = (
            build_job_package(Path(name, "kit"), job, Path(job.data.train)),
            Path(name, "one"),
        )
        single.mkdir()
        write_bundle(package, {key: tensor[0] for key, tensor in experts.items()}, single)
        sizes = [sum(file.stat().st_size for file in each.iterdir()) for each in (mixture, single)]
        predictors = [Predictor(each, threads=1) for each in (mixture, single)]
        passes = [[_query_ms(each, queries) for each in predictors] for _ in range(PASSES)]
    ours, one = map(median, zip(*passes, strict=True))
    return {
        "met": ours <= MAX_TIMES_SLOWER * one and sizes[0] <= MAX_TIMES_LARGER * sizes[1],
        "experts": len(next(iter(experts.values()))),
        "times_slower": ours / one,
        "times_larger": sizes[0] / sizes[1],
        "mixture": {"query_cpu_ms": ours, "bytes": sizes[0]},
        "one_expert": {"query_cpu_ms": one, "bytes": sizes[1]},
    }


def _query_ms(predictor: Predictor, queries: list[dict[str, str]]) -> float:
    """CPU time, which other programs disturb least."""
    started = time.process_time()
    for query in queries:
        predictor.predict([query])
    return 1000 * (time.process_time() - started) / len(queries)
