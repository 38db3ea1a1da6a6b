"""Settings that cannot hold together, each with its reason."""

from collections.abc import Iterator

from edgefl.codecs import SUMMABLE
from edgefl.job import Job
from edgefl.methods.one_shot.settings import with_one_upload
from edgefl.methods.pooled_experts.settings import with_pooled_experts
from edgefl.methods.split.settings import of_defence, with_split


def conflicts(job: Job) -> Iterator[str]:
    if job.uploads_once:
        yield from with_one_upload(job)
    if job.pools_experts:
        yield from with_pooled_experts(job)
    if job.splits_model:
        yield from with_split(job)
    yield from of_defence(job)
    yield from _of_rounds(job)
    yield from of_privacy(job)
    yield from _of_budgets(job)


def _of_budgets(job: Job) -> Iterator[str]:
    given = job.exchange
    for way, budget, share in (
        ("up", given.kb_up, given.keep_up),
        ("down", given.kb_down, given.keep_down),
    ):
        if budget and share:
            yield f"exchange.kb_{way} and exchange.keep_{way} both say how much is sent. Keep one."
        if budget and not job.takes_budgets:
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


def of_privacy(job: Job) -> Iterator[str]:
    if job.privacy.secure_sum:
        yield from _with_secure_sum(job)
    elif job.privacy.threshold != Job().privacy.threshold:
        yield "privacy.threshold is for a secure sum. Set privacy.secure_sum, or leave it out."
    yield from _of_differential_privacy(job)


def _with_secure_sum(job: Job) -> Iterator[str]:
    hidden = "privacy.secure_sum hides each update from the gateway"
    threshold, codec = job.privacy.threshold, job.exchange.codec
    if codec not in SUMMABLE:
        yield (
            f'privacy.secure_sum adds up whole numbers on a shared grid, which codec "{codec}" '
            f"does not send. Leave exchange.codec out, or choose from: {', '.join(SUMMABLE)}."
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
    for key, limit in (
        ("round.sample", job.round.sample),
        ("simulate.devices", job.simulate.devices),
    ):
        if limit and limit < threshold:
            yield f"privacy.threshold asks for a sum of {threshold} devices, but {key} is {limit}."


def _of_differential_privacy(job: Job) -> Iterator[str]:
    privacy = job.privacy
    if privacy.epsilon is None:
        if privacy.unit != "record" or privacy.clip or privacy.method != "dp-fedavg":
            yield (
                "Without privacy.epsilon there is no differential privacy. Set it, or leave "
                "privacy.unit, privacy.clip and privacy.method out."
            )
        return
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
    if privacy.protects_devices and job.exchange.codec == "trustformer":
        yield (
            'exchange.codec "trustformer" releases the weights of one device, which get no noise '
            'at the gateway. Choose another codec, or set privacy.unit to "record".'
        )
