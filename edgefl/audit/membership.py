"""Whether the released model tells which rows it was trained on (Yeom et al., 2018)."""

from edgefl.audit.questioning import losses
from edgefl.audit.ranking import Contest, Ranking, rank
from edgefl.audit.rows import Rows
from edgefl.audit.training import AuditedRun
from edgefl_models.examples import load_examples

MAX_EXAMPLES = 1000  # of each kind


def measure_membership(outcome: AuditedRun, rows: Rows) -> Ranking:
    """The attack takes a low loss for a sign of membership."""
    package, network = outcome.trainer.package, outcome.trainer.network
    members, outsiders = (
        -losses(network, outcome.released, load_examples(package, file, growing=True), MAX_EXAMPLES)
        for file in (rows.members, rows.outsiders)
    )
    return rank([Contest(members, outsiders)], "The rows kept from the fleet make no example.")
