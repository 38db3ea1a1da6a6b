"""Settings that cannot hold together, each with its reason."""

from collections.abc import Iterator, Mapping

from edgefl.arguments import dotted
from edgefl.job import BASELINES, Job
from edgefl.job.plugins import CODECS, METHODS, chosen_plugins
from edgefl.job.tables import AUTO


def conflicts(job: Job, *, on_device: bool = False) -> Iterator[str]:
    """Any plugin that the job chooses may add its own, by a class method of this name."""
    for plugin in chosen_plugins(job, on_device=on_device):
        if hasattr(plugin, "conflicts"):
            yield from plugin.conflicts(job)
    yield from _of_rounds(job)
    yield from _of_privacy(job)
    yield from _of_budgets(job)


def ruled_out(job: Job, subject: str, reasons: Mapping[str, str]) -> Iterator[str]:
    """A conflict for each of some keys that the job sets, to other than a default or zero.

    `reasons` maps keys or whole tables, separated by spaces, to what follows `subject`.
    """
    defaults = dict(dotted(Job().to_table()))
    given = [key for key, value in dotted(job.to_table()) if value and value != defaults.get(key)]
    for keys, reason in reasons.items():
        for key in given:
            if any(f"{key}.".startswith(f"{each}.") for each in keys.split()):
                yield f"{subject} {reason}, so {key} cannot apply. Remove it."


def takes_budgets(job: Job) -> bool:
    """Whether exchange.kb_up and exchange.kb_down can apply. The baselines ignore them."""
    method_allows = job.method in BASELINES or METHODS[job.method].takes_budgets
    return method_allows and job.exchange.codec in ("kmeans", AUTO) and not job.privacy.secure_sum


def can_be_summed(codec: str) -> bool:
    return codec == AUTO or getattr(CODECS[codec], "linear", False)


def _of_budgets(job: Job) -> Iterator[str]:
    given = job.exchange
    for way, budget, share in (
        ("up", given.kb_up, given.keep_up),
        ("down", given.kb_down, given.keep_down),
    ):
        if budget and share:
            yield f"exchange.kb_{way} and exchange.keep_{way} both say how much is sent. Keep one."
        if budget and not takes_budgets(job):
            yield (
                f'exchange.kb_{way} is for method "federated" with codec "kmeans" and no secure '
                "sum. Remove it."
            )


def _of_rounds(job: Job) -> Iterator[str]:
    settings = job.round
    if settings.buffer and settings.quorum:
        yield "round.buffer and round.quorum both say when a round closes. Keep one."
    for key, needed in (("quorum", settings.quorum), ("buffer", settings.buffer)):
        if needed and settings.sample and needed > settings.sample:
            yield f"round.{key} is {needed}, but round.sample chooses only {settings.sample}."


# Far below this, a gradient's squares round to 0 in float32, and it would pass unclipped.
MIN_RECORD_CLIP = 1e-9


def _of_privacy(job: Job) -> Iterator[str]:
    if job.privacy.secure_sum:
        yield from _with_secure_sum(job)
    elif job.privacy.threshold != Job().privacy.threshold:
        yield "privacy.threshold is for secure aggregation. Set privacy.secure_sum, or remove it."
    yield from _of_differential_privacy(job)


def _with_secure_sum(job: Job) -> Iterator[str]:
    hidden = "privacy.secure_sum hides each update from the gateway"
    threshold, codec = job.privacy.threshold, job.exchange.codec
    if not can_be_summed(codec):
        linear = [name for name, _ in CODECS.working() if can_be_summed(name)]
        yield (
            f'privacy.secure_sum adds up whole numbers on a shared grid, which codec "{codec}" '
            f"does not send. Leave exchange.codec out, or choose from: {', '.join(linear)}."
        )
    if job.aggregate.rule != "mean":
        yield f'{hidden}, and aggregate.rule "{job.aggregate.rule}" compares them. Keep one.'
    if job.aggregate.norm_bound:
        yield f"{hidden}, so aggregate.norm_bound cannot be checked. Keep one."
    if job.privacy.protects_devices:
        yield f'{hidden}, and privacy.unit "device" must bound each one there. Use "record".'
    for key, value in (("buffer", job.round.buffer), ("staleness", job.round.staleness)):
        if value:
            yield (
                "Under privacy.secure_sum, masks cancel only within one round, so no late "
                f"update can count. Remove round.{key}."
            )
    if (sample := job.round.sample) and sample < threshold:
        yield f"privacy.threshold asks for a sum of {threshold} devices; round.sample is {sample}."


def _of_differential_privacy(job: Job) -> Iterator[str]:
    privacy = job.privacy
    if privacy.epsilon is None:
        if privacy.unit != "record" or privacy.clip or privacy.method != "dp-fedavg":
            yield (
                "Without privacy.epsilon there is no differential privacy. Set it, or leave "
                "privacy.unit, privacy.clip and privacy.method out."
            )
        return
    if privacy.protects_records and job.data.scaling == "device":
        yield (
            'Under data.scaling "device" one record moves all the others, which privacy.unit '
            '"record" cannot bound. Choose "fleet", or protect devices.'
        )
    if job.round.new_rows:
        yield "round.new_rows makes a job run for good, and privacy.epsilon is finite. Keep one."
    if privacy.protects_records and privacy.method != "dp-fedavg":
        yield f'privacy.method "{privacy.method}" protects devices. Set privacy.unit to "device".'
    if privacy.protects_records and privacy.clip and privacy.clip < MIN_RECORD_CLIP:
        yield f"privacy.clip is too small to be enforced. Give {MIN_RECORD_CLIP:g} or more."
    if privacy.protects_devices and job.round.buffer:
        yield 'privacy.unit "device" is accounted by whole rounds. Remove round.buffer.'
    if privacy.protects_devices and job.aggregate.rule != "mean":
        yield 'privacy.unit "device" adds its noise to a sum. Set aggregate.rule to "mean".'
    if privacy.protects_devices and job.aggregate.norm_bound:
        yield 'privacy.unit "device" bounds updates by privacy.clip. Remove aggregate.norm_bound.'
    if job.train.update != Job().train.update and (
        privacy.protects_records or privacy.method != "dp-fedavg"
    ):
        yield "This kind of differential privacy takes its own local steps. Remove train.update."
