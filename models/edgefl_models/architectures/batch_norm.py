"""Batch normalization in a user's own model.

A layer's running statistics become weights, so they are masked, averaged and released like all
others. Late in the job they are held still, and training uses them as serving does (FixBN, Zhong
et al., 2023). Otherwise each device would go on normalizing by its own mix of labels.
"""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

BATCH_NORM = "batch-norm"  # a spec's feature: "frozen", or "shared" if any layer's statistics move
HELD_FROM = 0.5  # the share of the rounds
MOMENTUM = 0.2  # a round has few steps
# A statistic moves much further in a round than a weight, and would drown the others in an update.
GAIN = 16.0
SMALLEST_VARIANCE = 1e-12
SHARED_MEAN, SHARED_LOG_VARIANCE = STATISTICS = "shared_mean", "shared_log_variance"


def layers_of(module: nn.Module) -> list[_BatchNorm]:
    return [m for m in module.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


def is_frozen(layer: _BatchNorm) -> bool:
    """As its function returned it: in eval mode, or with parameters that need no gradient."""
    own = [each.requires_grad for each in layer.parameters(recurse=False)]
    return not layer.training or (bool(own) and not any(own))


class RunningStatistics:
    """Takes charge of one layer, whose class and place in the model stay as they are."""

    def __init__(self, layer: _BatchNorm) -> None:
        self.is_frozen, self.is_held = is_frozen(layer), False
        self._was_training = layer.training
        if not self.is_frozen:
            assert layer.running_mean is not None and layer.running_var is not None
            # As a logarithm, a variance stays positive whatever a codec or an optimizer adds.
            first = layer.running_mean, layer.running_var.clamp(min=SMALLEST_VARIANCE).log()
            del layer.running_mean, layer.running_var
            layer.shared_mean, layer.shared_log_variance = (nn.Parameter(x / GAIN) for x in first)
            layer.momentum = MOMENTUM
        layer.register_forward_pre_hook(self._before)
        layer.register_forward_hook(self._after, always_call=True)

    def _before(self, layer: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        self._was_training = layer.training
        # One row has no statistics to speak of.
        if self.is_frozen or self.is_held or (layer.training and len(inputs[0]) < 2):
            layer.training = False
        if not self.is_frozen:
            mean, log_variance = _shared(layer)
            layer.running_mean, layer.running_var = GAIN * mean, (GAIN * log_variance).exp()

    def _after(self, layer: _BatchNorm, *_: object) -> None:
        if layer.training:
            assert layer.running_mean is not None and layer.running_var is not None
            mean, log_variance = _shared(layer)
            mean.copy_(layer.running_mean / GAIN)
            log_variance.copy_(layer.running_var.clamp(min=SMALLEST_VARIANCE).log() / GAIN)
        layer.training = self._was_training


def _shared(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """They get no gradient, so the optimizer leaves them as the layer writes them."""
    mean, log_variance = (getattr(layer, name) for name in STATISTICS)
    return mean.detach(), log_variance.detach()
