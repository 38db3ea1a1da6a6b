import json

import pytest
from msgspec.structs import replace

from edgefl.job import Job
from edgefl.job.plugins import check_needs, needs_of
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings
from edgefl_models.spec import FEATURES, SPEC_FILE, ModelSpec

SPEC = ModelSpec(
    data=DataSettings(task="classify"),
    model=ModelSettings(),
    train=TrainSettings(),
    input_kind="text",
)


def test_a_spec_with_a_feature_is_kept_from_whoever_does_not_know_it(tmp_path):
    assert json.loads(SPEC.encode())["format"] == 1
    (tmp_path / SPEC_FILE).write_bytes(replace(SPEC, features={FEATURES[0]: True}).encode())
    needs = needs_of(Job(), ModelPackage(tmp_path).spec)
    assert {"kit:2", f"feature:{FEATURES[0]}"} < set(needs)
    check_needs(needs)

    (tmp_path / SPEC_FILE).write_bytes(replace(SPEC, features={"later": True}).encode())
    with pytest.raises(EdgeflError, match=r"needs later\. Upgrade"):
        ModelPackage(tmp_path)
    with pytest.raises(EdgeflError, match="needs feature:later"):
        check_needs(["feature:later"])
