"""Picks the rules by which a device takes part in a job."""

from random import Random

from edgefl.job import Job
from edgefl.rounds.device_state import DeviceState
from edgefl.rounds.one_shot_participant import OneShotParticipant
from edgefl.rounds.participant import Participant
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Identity


def participant_in(
    job: Job,
    method: Strategy,
    state: DeviceState,
    identity: Identity,
    random: Random,
    has_data: bool = True,
) -> Participant:
    if job.uploads_once:
        return OneShotParticipant(method, state, random, has_data)
    if job.privacy.secure_sum:
        # Imported late, to spare other jobs its library's memory.
        from edgefl.rounds.masked_participant import MaskedParticipant

        return MaskedParticipant(method, state, random, identity, job.privacy.threshold)
    return Participant(method, state, random)
