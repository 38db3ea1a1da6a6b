"""Whether the released model tells which rows it was trained on (Yeom et al., 2018)."""

from edgefl.privacy.audit.questioning import losses
from edgefl.privacy.audit.ranking import Contest, Ranking, rank
from edgefl.privacy.audit.rows import Rows
from edgefl.privacy.audit.training import Outcome
from edgefl_models.examples import load_examples

MOST_EXAMPLES = 1000  # of each kind


def measure_membership(outcome: Outcome, rows: Rows) -> Ranking:
    """The attack takes a low loss for a sign of membership."""
    kit, network = outcome.trainer.kit, outcome.trainer.network
    members, outsiders = (
        -losses(network, outcome.released, load_examples(kit, file, growing=True), MOST_EXAMPLES)
        for file in (rows.members, rows.outsiders)
    )
    return rank([Contest(members, outsiders)], "The rows kept from the fleet make no example.")
