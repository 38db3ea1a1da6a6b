"""Picks the kind of round that a job's privacy settings call for."""

from edgefl.rounds.masked_round import MaskedRound
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.rounds.plain_round import PlainRound


def open_round(opening: Opening) -> OpenRound:
    if opening.job.privacy.secure_sum:
        return MaskedRound(opening)
    return PlainRound(opening)
