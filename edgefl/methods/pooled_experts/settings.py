"""Settings that pooled experts rule out, each with its reason."""

from collections.abc import Iterator

from edgefl.job import Job


def with_pooled_experts(job: Job) -> Iterator[str]:
    method, plain = f'method "{job.method}"', Job()
    if job.privacy.secure_sum:
        yield f"{method} sums no updates, so privacy.secure_sum would hide nothing. Keep one."
    if job.privacy.epsilon is not None:
        yield (
            f"{method} shows other devices each token's hidden state, which privacy.epsilon "
            "cannot cover. Keep one."
        )
    if job.model.name != "moe":
        yield (
            f'{method} deals out the experts of a mixture, and model.name "{job.model.name}" is '
            'none. Set model.name to "moe".'
        )
    if job.exchange != plain.exchange:
        yield f"{method} sends no weights, so [exchange] does not apply. Use pooled.bits."
    if job.aggregate != plain.aggregate:
        yield f"{method} combines no updates, so [aggregate] does not apply. Remove it."
    for key in ("buffer", "staleness"):
        if getattr(job.round, key):
            yield f"Under {method} devices take turns, so none is late. Remove round.{key}."
    if job.round.sample:
        yield f"Under {method} a backbone learns only in its device's turns. Remove round.sample."
    if job.round.new_rows or job.round.release_every != plain.round.release_every:
        yield (
            f"{method} has one release, after its last round. Remove round.new_rows and "
            "round.release_every."
        )
    if job.simulate.bad.count:
        yield f"simulate.bad spoils updates, and {method} sends none. Remove it."
    if job.simulate.faults.away:
        yield (
            f"A simulation of {method} needs every host at its end, to score whole models. "
            "Remove simulate.faults.away."
        )
