"""Picks the rules by which a device takes part in a job."""

from random import Random

from edgefl.job import Job
from edgefl.rounds.device_state import DeviceState
from edgefl.rounds.participant import Participant
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Identity


def participant_in(
    job: Job,
    strategy: Strategy,
    state: DeviceState,
    identity: Identity,
    random: Random,
) -> Participant:
    if job.privacy.secure_sum:
        # Imported late, to spare other jobs its library's memory.
        from edgefl.rounds.masked_participant import MaskedParticipant

        return MaskedParticipant(strategy, state, random, identity, job.privacy.threshold)
    return Participant(strategy, state, random)
