"""The ways in which a fleet can learn."""

from collections.abc import Callable

from edgefl.codecs import CODECS
from edgefl.job import Job
from edgefl.methods.federated import federated
from edgefl.methods.one_shot import one_shot
from edgefl.methods.pooled_experts import pooled_experts
from edgefl.methods.split import split
from edgefl.methods.trustformer import trustformer
from edgefl.rounds.strategy import Learnable, Strategy
from edgefl_models.errors import EdgeflError

METHODS: dict[str, Callable[[Job, Learnable], Strategy]] = {
    "federated": federated,
    "one-shot": one_shot,
    "pooled-experts": pooled_experts,
    "split": split,
}
# Chosen by exchange.codec, as they differ from `federated` in what travels.
CODEC_METHODS: dict[str, Callable[[Job, Learnable], Strategy]] = {"trustformer": trustformer}
BASELINES = ("local", "central")
KNOWN_CODECS = (*CODECS, *CODEC_METHODS)


def check_choices(job: Job, *, simulated: bool) -> None:
    codec = job.exchange.codec
    if job.method not in (*METHODS, *BASELINES):
        choices = ", ".join((*METHODS, *BASELINES))
        raise EdgeflError(f'method is "{job.method}". Choose from: {choices}.')
    if codec not in KNOWN_CODECS:
        raise EdgeflError(f'exchange.codec is "{codec}". Choose from: {", ".join(KNOWN_CODECS)}.')
    if not simulated and job.method in BASELINES:
        raise EdgeflError(f'method "{job.method}" is a baseline, for `edgefl simulate` only.')
    if not simulated and codec in CODEC_METHODS:
        raise EdgeflError(
            f'exchange.codec "{codec}" gives each device a different model, so it is for '
            '`edgefl simulate` only. Deploy "kmeans" or "rows".'
        )


def make_strategy(job: Job, model: Learnable) -> Strategy:
    return CODEC_METHODS.get(job.exchange.codec, METHODS[job.method])(job, model)
