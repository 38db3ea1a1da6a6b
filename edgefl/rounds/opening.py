"""Picks the kind of round that a job's privacy settings call for."""

from edgefl.rounds.masked_round import MaskedRound
from edgefl.rounds.noised_round import NoisedRound
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.rounds.plain_round import PlainRound


def open_round(opening: Opening) -> OpenRound:
    if opening.job.privacy.secure_sum:
        return MaskedRound(opening)
    if opening.job.privacy.protects_devices:
        return NoisedRound(opening)
    return PlainRound(opening)
