"""How models that start from scratch are initialized and trained, unless the job says otherwise."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AdamSettings:
    """The hyperparameters of a device's Adam, which starts afresh in every round."""

    betas: tuple[float, float] = (0.9, 0.99)
    epsilon: float = 1e-8
    warmup_steps: int = 1


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The hyperparameters that a job has no key for. Each modality chooses its own."""

    adam: AdamSettings = AdamSettings()
    lr: float = 2e-3
    decay_from: float = 0.5  # the share of the rounds after which the rate falls
    final_lr_share: float = 0.1
    embedding_lr_scale: float = 1.0
    head_lr_scale: float = 1.0
    weight_decay: float = 0.0
    dropout: float = 0.0
    token_dropout: float = 0.0  # of an encoder's whole tokens
    input_noise: float = 0.0  # added to scaled numbers
    offset_noise: float = 0.0  # added to each column of a window as a whole
    label_smoothing: float = 0.0
    balance: float = 0.01  # weight of a mixture's balancing loss

    embedding_std: float = 0.05
    position_std: float = 0.1
    head_std: float = 0.05
    router_std: float = 0.05
    input_gain: float = 0.5  # gains are divided by the root of a layer's inputs
    inner_gain: float = 0.6
    output_gain: float = 0.1

    vocabulary: int = 8192
    feed_forward: int = 4  # hidden width, in model widths
    expert_feed_forward: int = 2
    row_tokens: int = 4  # a row of numbers becomes this many tokens
    patches: int = 16  # a window becomes at most this many
    trend_gains: tuple[
        float, ...
    ] = ()  # of each column's mean, slope and so on; see TrendEmbedding
    patch_gain: float = 1.0  # of the readings themselves, beside their trends

    def lr_factor(self, progress: float) -> float:
        late = max(0.0, progress - self.decay_from) / (1 - self.decay_from)
        return 1 - (1 - self.final_lr_share) * (1 - math.cos(math.pi * late)) / 2


_TRENDS = Tuning(
    lr=1e-3,
    input_noise=0.2,
    dropout=0.1,
    patches=4,
    trend_gains=(1, 4, 2),
    patch_gain=0.25,
    feed_forward=1,
    expert_feed_forward=1,
)
# A spec's feature, which names one of these in place of its modality's own. They fix the shapes of
# weights, so a change needs a new name.
TUNING = "tuning"
NAMED_TUNINGS = {
    # The few rows of a rare label are soon learned by heart.
    "rare-rows": Tuning(
        lr=1e-3, weight_decay=0.2, label_smoothing=0.05, row_tokens=2, feed_forward=2
    ),
    "trends": _TRENDS,
    # Without the offsets, the model knows each training machine by its many sensors' levels.
    "remaining-life": replace(_TRENDS, offset_noise=0.35, patch_gain=0.05),
    "anomaly": Tuning(input_noise=0.2, patches=8, feed_forward=2, expert_feed_forward=1),
    "forecast": Tuning(
        lr=1e-3,
        decay_from=0.1,
        final_lr_share=0.01,
        input_noise=0.6,
        patches=4,
        feed_forward=2,
        expert_feed_forward=1,
    ),
}
