import numpy as np

from edgefl.rounds.gate import objection, standards_after
from edgefl_models.scores import Score
from edgefl_models.tasks.metrics import bootstrapped

MARGIN = 0.02


def accuracy(right, of):
    correct = np.arange(of) < right
    return bootstrapped(lambda rows: {"accuracy": correct[rows].mean()}, of, {})


def test_one_row_of_forty_is_chance_and_the_same_share_of_many_is_not():
    for right in (40, 36):
        assert not objection(accuracy(right - 1, 40), (accuracy(right, 40),), MARGIN)
    assert "0.9750, after 1.0000" in objection(accuracy(975, 1000), (accuracy(1000, 1000),), MARGIN)
    assert objection(accuracy(25, 40), (accuracy(36, 40),), MARGIN)


def test_releases_that_are_each_a_little_worse_cannot_slide_away_from_the_best():
    standards, released = (), []
    for number in range(31):
        score = Score("accuracy", 0.9 * 0.981**number, True)
        if not objection(score, standards, MARGIN):
            standards = standards_after(score, standards)
            released.append(score.value)
    assert released == [0.9, 0.9 * 0.981]


def test_a_rising_correlation_does_not_excuse_a_larger_error():
    before, after = (Score("pearson", r, True, {"rmse": e}) for r, e in ((0.9, 1.17), (0.95, 7.38)))
    assert objection(after, (before,), MARGIN) == "its validation rmse is 7.3800, after 1.1700"
    assert not objection(Score("rmse", 1.0, False, {"pearson": 0.9}), (before,), MARGIN)


def test_a_model_that_forgets_a_rare_label_is_refused_at_the_same_accuracy():
    before, after = (Score("accuracy", 0.97, True, {"balanced_accuracy": b}) for b in (0.85, 0.49))
    assert "balanced_accuracy" in objection(after, (before,), MARGIN)


def test_with_a_label_renamed_the_models_are_compared_on_the_others():
    served = Score("accuracy", 0.95, True, recalls={"on": 0.95, "off": 0.95})
    as_good = Score("accuracy", 0.7, True, recalls={"on": 0.95, "off": 0.95, "dim": 0.2})
    worse = Score("accuracy", 0.96, True, recalls={"on": 0.95, "off": 0.8, "dim": 1.0})
    assert not objection(as_good, (served,), MARGIN)
    assert "both models have is 0.8750, after 0.9500" in objection(worse, (served,), MARGIN)
    assert standards_after(as_good, (served,)) == (as_good,)
