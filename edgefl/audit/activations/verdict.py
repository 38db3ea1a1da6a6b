"""Weighs what each defence hides against what it costs, and says which to use."""

import math
from collections.abc import Iterator, Sequence

from edgefl.audit.activations.findings import DefenceTrial, Setting
from edgefl.methods.split.defences.catalogue import DEFENCES, NONE
from edgefl_models.scores import Score

BALANCE = 0.5  # VFLAIR-LLM's beta: the weight of the score beside that of recovery
SMALL_COST = 0.03


def dcs(recovery: float, cost: float) -> float:
    """VFLAIR-LLM's defence capability score, with an ideal recovery of 0."""
    return 1 / (1 + math.sqrt((1 - BALANCE) * recovery**2 + BALANCE * max(cost, 0) ** 2))


def ranked(trials: Sequence[DefenceTrial], kind: Score) -> list[DefenceTrial]:
    """Fills in each one's cost and DCS. A loss has no bound, so its cost is the likelihood lost."""
    base = undefended(trials).score
    for trial in trials:
        if kind.higher_is_better:
            trial.cost = base - min(trial.score, trial.bundle_score)
        else:
            trial.cost = -math.expm1(base - max(trial.score, trial.bundle_score))
        trial.dcs = dcs(trial.leak.recovery, trial.cost)
    return sorted(trials, key=lambda trial: (-trial.dcs, trial.setting.defence != NONE))


def undefended(trials: Sequence[DefenceTrial]) -> DefenceTrial:
    return next(trial for trial in trials if trial.setting.defence == NONE)


def cheapest_halving(trials: Sequence[DefenceTrial]) -> DefenceTrial | None:
    base = undefended(trials).leak.recovery
    halving = [trial for trial in trials if 0 < base >= 2 * trial.leak.recovery]
    return min(halving, key=lambda trial: trial.cost, default=None)


def recommended(best: Setting, confirmed: Sequence[DefenceTrial]) -> Setting:
    """The best of the ranking, unless its longer trial failed or did no better than none."""
    minimum = undefended(confirmed).dcs
    held = any(trial.setting == best and trial.dcs > minimum for trial in confirmed)
    return best if held else Setting()


def job_lines(setting: Setting) -> list[str]:
    strength = [] if setting.strength is None else [f"strength = {float(setting.strength)}"]
    return ["[split]", f'defence = "{setting.defence}"', *strength]


def conclusions(best: Setting, confirmed: Sequence[DefenceTrial], unit: str) -> Iterator[str]:
    """From the confirming trials' figures, which took no part in the choice."""

    def effect(trial: DefenceTrial) -> str:
        points = f"{abs(100 * trial.cost):.1f} points"
        return (
            f"{trial.setting}: {trial.leak.recovery:.0%} recovered, "
            f"{'at a cost' if trial.cost >= 0 else 'with a gain'} of {points}."
        )

    base, halving = undefended(confirmed), cheapest_halving(confirmed)
    yield f"Undefended, the gateway recovers {base.leak.recovery:.0%} of {unit}."
    if best.defence == NONE:
        yield "By DCS, no defence that was tried is worth its cost."
    elif recommended(best, confirmed) != best:
        yield f"{best} ranked first, but its longer trial did not beat no defence."
    yield from (
        f"The best by DCS is {effect(trial)}"
        for trial in confirmed
        if trial.setting == best != base.setting
    )
    bargain = f"halves recovery for at most {100 * SMALL_COST:g} points"
    if halving and halving.cost <= SMALL_COST:
        yield f"A setting that {bargain} is {effect(halving)}"
    else:
        cheapest = f" The cheapest that halves it is {effect(halving)}" if halving else ""
        yield f"No setting was confirmed to be one that {bargain}.{cheapest}"
    if best.defence != NONE and DEFENCES[best.defence].learns:
        yield f"{best.defence} learns to hide, so it hides less of the first steps' rows."
