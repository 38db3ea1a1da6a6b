"""The device's turns: a model's ends on its data, with the gateway's layers between them."""

import logging
import time
from typing import TYPE_CHECKING, Any, cast

from edgefl.methods.split.gateway_client import GatewayClient
from edgefl.privacy.ledger import Ledger
from edgefl.rounds.device_state import Train
from edgefl_device.learner import Learner, TrainingResult
from edgefl_models.errors import Unavailable
from edgefl_models.examples import Examples

if TYPE_CHECKING:
    from edgefl.methods.split.model.trainer import EndsTrainer
    from edgefl.methods.split.turn import Turns

log = logging.getLogger(__name__)


class SplitLearner(Learner):
    def __init__(self, line: GatewayClient, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._line = line
        self._turns: Turns | None = None

    def _train(
        self, order: Train, examples: Examples, ledger: Ledger | None, outcome: TrainingResult
    ) -> TrainingResult:
        from edgefl.methods.split.turn import Turns

        job, started = self._job, time.monotonic()
        self._accounts.note_unprotected()
        trainer = cast(
            "EndsTrainer", self._source.training_thread.trainer(self._package, self._package_hash)
        )
        self._turns = self._turns or Turns(job, self._method, trainer, self._name)
        outcome = outcome._replace(told_rows=len(examples))
        try:
            made = self._turns.take(self._line.call, order, examples)
        except Unavailable as why:
            log.warning("this turn is lost, and the gateway will call for another. %s", why)
            return outcome
        speed = self._speed(job.train.steps, examples, started)
        return outcome._replace(contribution=made, examples_per_s=speed)
