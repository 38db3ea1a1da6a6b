"""Fetches the experts from their hosts, one at a time, for a device's own bundle."""

import logging
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from edgefl.methods.pooled_experts.asking import Exchange, Unanswered, ask
from edgefl.methods.pooled_experts.host import NO_CONSENT
from edgefl.methods.pooled_experts.model.assembly import assemble_bundle
from edgefl.methods.pooled_experts.model.layout import MATRICES, BackbonePackage, Expert
from edgefl.methods.pooled_experts.peers import Peers
from edgefl.methods.pooled_experts.records import Collect, Pool
from edgefl.privacy.grants import MODEL, allow_command
from edgefl.transport.calls.caller import Failure
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.weights import Weights


def check_consent(exchange: Exchange, hosts: set[str]) -> None:
    """Raises Unanswered unless all of them consent, so that nothing is fetched in vain."""
    try:
        ask(exchange, dict.fromkeys(sorted(hosts), Collect()))
    except Unanswered as failed:
        if Failure.FORGOTTEN.value not in failed.reasons.values():
            raise
        ask(exchange, dict.fromkeys(sorted(hosts), Collect()))


def fetch_experts(
    exchange: Exchange, pool: Pool, package: BackbonePackage, hosts: set[str]
) -> Iterator[tuple[Expert, Weights]]:
    shapes = [(rows, columns) for rows, columns in map(package.expert_shapes.__getitem__, MATRICES)]
    for host in sorted(hosts):
        for expert in pool.experts_of(host):
            matrices = ask(exchange, {host: Collect(expert)}, {host: shapes})[host]
            yield expert, dict(zip(MATRICES, matrices, strict=True))


log = logging.getLogger(__name__)


class ExpertCollector(threading.Thread):
    """The thread that builds a device's own bundle.

    Goes `without` the hosts named. When it has ended, `error` is set if there is no bundle.
    """

    def __init__(self, peers: Peers, bundle: Path, without: Collection[str]) -> None:
        super().__init__(daemon=True, name=f"{peers.name} collecting")
        self.error: Exception | None = None
        self._peers, self._bundle, self._without = peers, bundle, set(without)

    def run(self) -> None:
        try:
            self._collect()
        except Unanswered as failed:
            fix = "run again, or you name them with --without"
            if NO_CONSENT in failed.reasons.values():
                fix = f"have run {allow_command([MODEL])}"
            self.error = EdgeflError(
                f"not all experts could be collected ({failed}). Use `edgefl device collect` once "
                f"those hosts {fix}"
            )
        except Exception as error:  # the device's loop decides whether it is fatal
            self.error = error

    def _collect(self) -> None:
        peers, last = self._peers, self._peers.checkpoint.turn
        if not last.turns:
            raise EdgeflError("this device has taken no turn, so it has no backbone")
        pool = peers.pool()
        if unknown := self._without - pool.hosts:
            raise EdgeflError(f"--without names {', '.join(sorted(unknown))}, which hosts nothing")
        hosts = pool.hosts - self._without
        check_consent(peers.exchange, hosts)
        experts = fetch_experts(peers.exchange, pool, peers.package, hosts)
        with new_folder(self._bundle) as folder:
            missing = assemble_bundle(peers.package, peers.backbone()[0], experts, folder)
        if missing:
            lost = ", ".join(sorted(pool.hosts - hosts))
            log.warning("the model routes around the %d experts of %s", len(missing), lost)
