import numpy as np
import pytest

from edgefl.codecs.none import NoneCodec
from edgefl.job.file import load_job
from edgefl.rounds.strategy import OptimizingGateway
from edgefl_models.errors import EdgeflError

CODEC = NoneCodec({"w": (3,)})
CHANGES = np.array([[0.5, -0.01, 0.0], [0.1, 0.02, 0.0], [-0.3, 0.0005, 0.2]], np.float32)


def steps_of(*settings):
    """Each round has a new gateway, as after a restart, with only the committed memory."""
    job, memory, steps = load_job(None, settings), {}, []
    for change in CHANGES:
        payload, memory = OptimizingGateway(CODEC, 0.5, job).step({"w": change.copy()}, memory, b"")
        steps.append(CODEC.decode(payload)["w"])
    return np.array(steps)


def test_nesterov_adds_its_velocity_ahead():
    assert steps_of()[:, 0] == pytest.approx([0.75, 0.275, -0.3625])


@pytest.mark.parametrize("name", ["adam", "yogi"])
def test_adaptive_optimizers_follow_the_papers_recurrence(name):
    mean, variance, expected = 0, 0.05**2, []
    for change in CHANGES.astype(float):
        mean = 0.9 * mean + 0.1 * change
        if name == "adam":
            variance = 0.8 * variance + 0.2 * change**2
        else:
            variance = variance - 0.2 * change**2 * np.sign(variance - change**2)
        expected.append(0.3 * mean / (np.sqrt(variance) + 0.05))
    table = "fedopt={lr=0.3, beta1=0.9, beta2=0.8, tau=0.05}"
    assert steps_of(f"aggregate.optimizer={name}", table) == pytest.approx(np.array(expected), 1e-5)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("exchange.momentum=0.5", "fedopt.beta1"), ("method=one-shot", "aggregate.optimizer cannot")],
)
def test_an_optimizer_is_refused_where_it_or_another_key_would_be_ignored(setting, reason):
    with pytest.raises(EdgeflError, match=reason):
        load_job(None, ["aggregate.optimizer=adam", setting])
