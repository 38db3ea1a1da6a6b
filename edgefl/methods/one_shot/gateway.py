"""The gateway in a one-shot job."""

from typing import Any

from edgefl.methods import method_of
from edgefl.methods.one_shot.coordinator import OneShotCoordinator
from edgefl.methods.one_shot.intake import is_news, with_upload, without_revoked
from edgefl.methods.one_shot.settings import OneShotSettings
from edgefl.roles.gateway import GatewayRole
from edgefl.rounds.coordinator import Coordinator
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Update, Version
from edgefl_models.errors import EdgeflError


class OneShotGatewayRole(GatewayRole):
    """One-shot learning's part in the gateway."""

    serves_weights_alone = False  # it must know whose experts the mixture has

    def coordinator(self, *arguments: Any, paused: bool) -> Coordinator:
        return OneShotCoordinator(*arguments, paused=paused)

    def check_more_rounds(self) -> None:
        raise EdgeflError(
            "Each device of this job trains only once, so it can have no more rounds. "
            "`edgefl gateway new-job` has them train again."
        )

    def check_rollback(self, earlier: Version, *, retrain: bool) -> None:
        if self._has_revoked_expert(earlier):
            raise EdgeflError(
                f"{self.store.folder}: the earlier release holds a revoked device's expert."
            )

    def check_model(self, *, last_round: bool) -> None:
        version = self.store.progress().version if last_round else self.store.released()
        if version and self._has_revoked_expert(version):
            raise EdgeflError(
                f"{self.store.folder}: this model still holds a revoked device's expert. "
                "`edgefl gateway run DIR --until-done` takes it out."
            )

    def _has_revoked_expert(self, version: Version) -> bool:
        return self.store.progress().holds_revoked_upload(version, self.store.enrolled())

    def revocation_note(self, device: str) -> str:
        has_expert = device in self.store.progress().uploads
        return "Its expert goes when the gateway next runs a round." if has_expert else ""

    def take_upload(self, device: str, key: bytes, update: Update) -> str:
        state = without_revoked(self.store.state(), self.store.enrolled())
        if not is_news(state.progress, device, update):
            if state.progress.counted[device].id != update.id:
                raise Dropped("stale", f"{device} has since sent a later upload")
            return f"The expert of {device} was in already."
        strategy = method_of(self.job).strategy(self.context.package)
        self.store.keep_upload(with_upload(state, strategy, device, key, update), device)
        instead = ", in place of its earlier one" * (device in state.progress.uploads)
        return f"Took the expert of {device}{instead}."

    def status(self, status: dict[str, Any]) -> dict[str, Any]:
        uploads, enrolled = self.store.progress().uploads, self.store.enrolled()
        mixed = {name for name, upload in uploads.items() if upload.mixed}
        valid = {name for name, upload in uploads.items() if enrolled.get(name) == upload.key}
        left_out = {name for name in valid if uploads[name].left_out}
        valid -= left_out
        gate, arriving, leaving = OneShotSettings.of(self.job).gate, valid - mixed, mixed - valid
        arriving |= {name for name in valid if uploads[name].corrected}
        settled = not (arriving or leaving)
        changes = "" if settled else f", {len(arriving)} to add and {len(leaving)} to remove"
        summary = [f"Mixture: {len(mixed)} expert(s){changes}; the gate is {gate}"]
        if not leaving and self._has_revoked_expert(self.store.progress().version):
            settled = False
            summary.append("It also holds a revoked device's expert, until the next round.")
        if left_out:
            summary.append(f"Left out, as untrained or refused: {', '.join(sorted(left_out))}")
        return {
            "done": status["done"] and settled,
            "missing": [name for name in status["missing"] if name not in valid | left_out],
            "mixture": {
                "gate": gate,
                "experts": sorted(mixed),
                "arriving": sorted(arriving),
                "leaving": sorted(leaving),
                "left_out": sorted(left_out),
            },
            "method_summary": summary,
        }
