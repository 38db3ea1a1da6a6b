"""A new job's releases must match the served model only where both answer one question."""

import shutil
from types import SimpleNamespace

import pytest

from edgefl_gateway.earlier_jobs import SERVED
from edgefl_gateway.jobs import _served_score
from edgefl_gateway.store import PACKAGE
from sensors import make_bundles

LIFE = {"task": "regress", "target": "life"}


@pytest.mark.parametrize(
    ("before", "after", "is_standard"),
    [
        (LIFE, LIFE | {"window": 16}, True),
        (LIFE | {"target_row": "middle"}, LIFE, False),
        ({"task": "anomaly", "inputs": ("flow",)}, {"task": "anomaly"}, False),
    ],
)
def test_served_score_is_a_standard_only_for_the_same_question(
    tmp_path, before, after, is_standard
):
    for name, data in ((SERVED, before), (PACKAGE, after)):
        shutil.copytree(*make_bundles(tmp_path / f"made-{name}", **data), tmp_path / name)
    new = SimpleNamespace(validation=f"made-{PACKAGE}/sample.csv")
    assert bool(_served_score(tmp_path, new)) == is_standard
