import subprocess
import sys

import pytest

from edgefl_models.architectures import architecture_name, check_model_name
from edgefl_models.plugins import MissingPlugin

LOAD_ALL = """
import sys
from edgefl_models.architectures import check_model_name
from edgefl_models.modalities import MODALITIES
from edgefl_models.tasks import TASKS
from edgefl_models.training.local_update import LOCAL_UPDATES

check_model_name("moe")
print([len(dict(each)) > 1 for each in (MODALITIES, TASKS, LOCAL_UPDATES)], "torch" in sys.modules)
"""


def test_tasks_modalities_and_local_updates_load_without_torch():
    printed = subprocess.check_output([sys.executable, "-c", LOAD_ALL], text=True)
    assert printed == "[True, True, True] False\n"


def test_a_models_name_leads_to_its_entry_point():
    names = ["moe", "hf:a/b", "hf:./a.py:b", "dir/a.py:build", "mamba:small"]
    assert [*map(architecture_name, names)] == ["moe", "hf", "hf", "custom", "mamba"]


@pytest.mark.parametrize("name", ["resnet", "hf", "custom", "custom:a"])
def test_unknown_model_is_refused_with_the_spellings_that_work(name):
    with pytest.raises(MissingPlugin, match=f'"{name}".*FILE.py:FUNCTION, hf:NAME, moe'):
        check_model_name(name)
