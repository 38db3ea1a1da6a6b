import numpy as np
import pytest
import safetensors.numpy

from edgefl.storage.database import Damaged
from edgefl.storage.lock import is_running, locked
from edgefl.storage.tensors import TensorFiles
from edgefl_models.errors import EdgeflError


def test_changed_or_missing_tensors_are_never_loaded(tmp_path):
    files = TensorFiles(tmp_path)
    name = files.save({"w": np.ones(4, np.float32)})
    assert files.load(name)["w"].tolist() == [1] * 4
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1] + b"\0")
    with pytest.raises(Damaged, match="fails its hash"):
        files.load(name)
    files.keep_only([])
    with pytest.raises(Damaged, match="is missing"):
        files.load(name)


def test_saved_file_is_the_one_that_the_library_writes(tmp_path):
    tensors = {
        "bytes": np.arange(3, dtype=np.uint8),
        "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "empty": np.zeros((0, 2), np.float32),
    }
    written = tmp_path / TensorFiles(tmp_path).save(tensors)
    assert written.read_bytes() == safetensors.numpy.save({n: t.copy() for n, t in tensors.items()})


def test_folder_has_one_holder_at_a_time(tmp_path):
    with locked(tmp_path):
        assert is_running(tmp_path)
        with pytest.raises(EdgeflError, match="another edgefl process"), locked(tmp_path):
            pass
    assert not is_running(tmp_path)
