"""Settings that a split model rules out, each with its reason."""

from collections.abc import Iterator

from edgefl.job import Job
from edgefl.methods.split.defences.catalogue import NONE, objections
from edgefl_models.architectures import code_file

METHOD = 'method "split"'


def of_defence(job: Job) -> Iterator[str]:
    """A baseline takes a split job's file as it is, and sends nothing to defend."""
    yield from objections(job.split.defence, job.split.strength)
    if job.split.defence != NONE and job.method not in ("split", "local", "central"):
        yield f'split.defence would protect nothing under method "{job.method}". Remove it.'


def with_split(job: Job) -> Iterator[str]:
    yield from _of_privacy(job)
    yield from _of_the_cut(job)
    yield from _of_task(job, job.data.task)
    for key in ("buffer", "staleness"):
        if getattr(job.round, key):
            yield f"Under {METHOD} a turn ends with its round, so none is late. Remove round.{key}."
    if job.exchange.codec == "trustformer":
        yield f'{METHOD} trains one model, and codec "trustformer" one for each device. Keep one.'
    if job.simulate.bad.scaled or job.simulate.bad.noise:
        yield f"With {METHOD}, simulate.bad can only flip labels. Remove its other keys."
    if job.split.schedule == "sequential":
        for key, value in (
            ("aggregate.rule", job.aggregate.rule != "mean"),
            ("aggregate.norm_bound", job.aggregate.norm_bound),
            ("exchange.momentum", job.exchange.momentum),
        ):
            if value:
                yield f'split.schedule "sequential" averages nothing, so {key} cannot apply.'


def _of_task(job: Job, task: str | None) -> Iterator[str]:
    """A task that the job leaves open is checked with its package."""
    if task == "seq2seq":
        yield f'{METHOD} cuts one stack of layers, and "seq2seq" has two. Choose another method.'
    if task == "causal-lm" and job.split.shape == "head-tail" and job.split.defence != NONE:
        yield (
            'With split.shape "head-tail" the gateway gets the labels, which for "causal-lm" are '
            'the text itself, so split.defence would hide nothing. Choose "head-body-tail".'
        )


def _of_privacy(job: Job) -> Iterator[str]:
    seen = f"{METHOD} shows the gateway each token's activations"
    if job.privacy.secure_sum:
        yield f"{seen}, which privacy.secure_sum cannot hide. Keep one."
    if job.privacy.epsilon is not None:
        yield f"{seen}, which privacy.epsilon cannot cover. Keep one."


def _of_the_cut(job: Job) -> Iterator[str]:
    split, model = job.split, job.model
    if code_file(model.name):
        yield f"{METHOD} cannot cut a model of your own code. Choose a built-in or pretrained one."
    if split.shape == "head-tail" and split.tail_layers:
        yield 'With split.shape "head-tail" the gateway has the tail. Remove split.tail_layers.'
    for_gateway = model.layers - split.head_layers - split.tail_layers
    if not model.pretrained and for_gateway < (split.shape == "head-body-tail"):
        yield (
            f"split.head_layers is {split.head_layers} and split.tail_layers is "
            f"{split.tail_layers}, but model.layers is only {model.layers}. Leave the gateway one."
        )
