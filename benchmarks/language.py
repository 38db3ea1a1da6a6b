"""Fleets that learn to translate, and to continue a text."""

import math
from collections import Counter
from pathlib import Path
from statistics import fmean

from benchmarks.learning import UNMASKED, against_target, compared
from edgefl.bench import Figures
from edgefl.bench.measuring import logged, scratch_folder
from edgefl.bench.reference_jobs import figures_of, reference_job, simulated
from edgefl.job import Job
from edgefl_models.data import hold_out, read_table
from edgefl_models.examples import NO_TARGET
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.serving import Predictor

DISCOUNT = 0.75
BERTSCORE_MODEL = "distilbert-base-uncased"

EXCHANGES = {
    "shared": (),
    "kmeans": (UNMASKED,),
    "none": (UNMASKED, "exchange.codec=none"),
    "local": ("method=local",),
    "central": ("method=central",),
    **{
        f"trustformer_{ratio}": (UNMASKED, "exchange.codec=trustformer", f"exchange.ratio={ratio}")
        for ratio in (0.1, 0.5, 0.9)
    },
}


def measure_translate(data_dir: Path | None) -> Figures:
    names = "shared", "kmeans", "none", "local"
    ours, unmasked, none, local = (figures_of("translate", data_dir, *EXCHANGES[n]) for n in names)
    others = {"unmasked": unmasked, "local": local}
    return against_target(ours, 15, 600) | compared(ours, none) | others


def measure_trustformer(data_dir: Path | None) -> Figures:
    """METEOR and BERTScore are of the bundle: where devices differ, the first one's model."""
    results = {}
    for name, changes in EXCHANGES.items():
        job = reference_job("translate", data_dir, *changes)
        with simulated(job, name) as (figures, bundle):
            test = Path(str(job.data.test))
            said = [str(answer["prediction"]) for answer in Predictor(bundle).predict_file(test)]
        meant = list(read_table(test, text=["target"]).text["target"])
        extras = {"meteor": _meteor(said, meant), "bertscore": _bertscore(said, meant)}
        results[name] = figures | logged(name, extras)
    return results


def _meteor(said: list[str], meant: list[str]) -> float | None:
    try:
        from nltk.tokenize import wordpunct_tokenize as words
        from nltk.translate.meteor_score import single_meteor_score

        pairs = zip(said, meant, strict=True)
        return fmean(single_meteor_score(words(truth), words(text)) for text, truth in pairs)
    except (ImportError, LookupError):  # no nltk, or no WordNet
        return None


def _bertscore(said: list[str], meant: list[str]) -> float | None:
    try:
        from bert_score import score

        # An empty text makes it fail with transformers 5.
        said = [text.strip() or "." for text in said]
        return float(score(said, meant, model_type=BERTSCORE_MODEL)[2].mean())
    except (ImportError, OSError):  # no bert-score, or no model
        return None


def measure_shakespeare(data_dir: Path | None) -> Figures:
    job = reference_job("shakespeare-moe", data_dir)
    with simulated(job, "shakespeare-moe") as (ours, bundle):
        bigram = _bigram_loss(job, ModelPackage(bundle))
    none = figures_of("shakespeare-moe", data_dir, *EXCHANGES["none"])
    local = figures_of("shakespeare-moe", data_dir, "method=local")
    ratio = ours["score"] / none["score"]
    return {"loss_ratio": ratio, "bigram_loss": bigram, **compared(ours, none), "local": local}


def _bigram_loss(job: Job, package: ModelPackage) -> float:
    """Interpolated Kneser-Ney, on the same tokens and the same held-out text."""
    with scratch_folder() as folder:
        files = hold_out(Path(str(job.data.train)), package.spec.data, folder, job.seed)
        train, test = (_pairs(package, file) for file in files)
    seen = Counter[int]()
    for (first, _), count in train.items():
        seen[first] += count
    followers, leaders = (Counter(pair[side] for pair in train) for side in (0, 1))

    def probability(first: int, second: int) -> float:
        alone = (leaders[second] + 1) / (len(train) + package.spec.tokens.size)
        if not seen[first]:
            return alone
        together = max(train[first, second] - DISCOUNT, 0)
        return (together + DISCOUNT * followers[first] * alone) / seen[first]

    total = sum(count * math.log(probability(*pair)) for pair, count in test.items())
    return -total / test.total()


def _pairs(package: ModelPackage, path: Path) -> Counter[tuple[int, int]]:
    pairs = Counter[tuple[int, int]]()
    for batch in load_examples(package, path).batches(256):
        real = batch["target"] != NO_TARGET
        pairs.update(zip(batch["ids"][real].tolist(), batch["target"][real].tolist(), strict=True))
    return pairs
