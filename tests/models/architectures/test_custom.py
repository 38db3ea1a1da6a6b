from pathlib import Path

import pytest
from msgspec.structs import replace

from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import weights_sha256

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "convolution.py"

TEXT_MODEL = """
from torch import nn

class Model(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layer = nn.TransformerEncoderLayer(sizes.width, sizes.heads, 64, batch_first=True)

    def forward(self, ids, mask):
        return self.layer(self.embedding(ids), src_key_padding_mask=~mask)
"""


@pytest.fixture(scope="module")
def package(toy, make_package):
    sensors = toy("windows")
    data = replace(sensors.package.spec.data, max_tokens=None)
    return make_package(sensors.train_file, data, name=f"{EXAMPLE}:build")


def test_worked_example_learns_and_is_served_without_its_code(toy, package, make_bundle):
    sensors, trainer = toy("windows"), Trainer(package, code=EXAMPLE)
    examples = load_examples(package, sensors.train_file)
    first, again = (
        trainer.train(package.initial_weights(0), examples, seed=0, progress=0, steps=40).weights
        for _ in range(2)
    )
    assert weights_sha256(first) == weights_sha256(again)
    assert Predictor(make_bundle(package, first)).score_file(sensors.test_file).value > 0.9


def test_package_holds_neither_the_code_nor_its_folder(package):
    everything = b"".join(path.read_bytes() for path in package.folder.iterdir())
    assert b"nn.Conv1d" not in everything and bytes(EXAMPLE.parent) not in everything


def test_file_with_another_hash_is_never_run(package, tmp_path):
    other, trace = tmp_path / "convolution.py", tmp_path / "ran"
    other.write_text(f"open({str(trace)!r}, 'w')\n" + EXAMPLE.read_text())
    with pytest.raises(EdgeflError, match="is not the job's"):
        Trainer(package, code=other)
    with pytest.raises(EdgeflError, match="--code"):
        Trainer(package)
    assert not trace.exists()


def test_text_model_of_torchs_own_layers_is_served_at_any_length(
    toy, make_package, make_bundle, tmp_path
):
    text, code = toy("text"), tmp_path / "model.py"
    code.write_text(TEXT_MODEL)
    package = make_package(text.train_file, name=f"{code}:Model")
    examples = load_examples(package, text.train_file)
    trained = Trainer(package, code=code).train(
        package.initial_weights(0), examples, seed=0, progress=0
    )
    assert Predictor(make_bundle(package, trained.weights)).score_file(text.test_file).value > 0.9


FROZEN_MODEL = """
import torch
from edgefl_test_neighbour import WIDTH
from torch import nn

class Model(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.frozen = nn.Linear(sizes.columns, WIDTH).requires_grad_(False)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.scale = torch.randn(WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, values):
        return self.mix(self.frozen(values) * self.scale + self.shift)
"""


def test_device_trains_with_the_frozen_values_that_are_served(
    toy, make_package, make_bundle, tmp_path
):
    rows, code = toy("rows"), tmp_path / "model.py"
    code.write_text(FROZEN_MODEL)
    (tmp_path / "edgefl_test_neighbour.py").write_text("WIDTH = 8")
    package, other = (
        make_package(rows.train_file, name=f"{code}:Model", seed=seed) for seed in (1, 2)
    )
    weights = package.initial_weights(0)
    on_device = Trainer(package, code=code).evaluate(
        weights, load_examples(package, rows.test_file)
    )
    served = Predictor(make_bundle(package, weights)).score_file(rows.test_file)
    assert served.others == pytest.approx(on_device.others, rel=1e-5)
    assert weights_sha256(other.initial_weights(0)) != weights_sha256(weights)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def other(sizes): pass", "defines no function build"),
        ("def build(sizes): return nn.Linear(3, widht)", "model.py, line 3: NameError"),
        ("raise SystemExit(2)", "model.py, line 3: SystemExit"),
        ("def build(sizes): return nn.GRU(sizes.columns, 3)", "output is a tuple"),
        ("def build(sizes): return nn.Linear(3, 3).double()", "weight is torch.float64"),
        (
            "def build(sizes):\n"
            "    return nn.Sequential(nn.Linear(sizes.columns, 3), nn.Tanh(), nn.ELU(1, True))",
            "inplace operation",
        ),
        (
            "import random\ndef build(sizes): return nn.Threshold(99, random.random())",
            "built twice",
        ),
        ("def build(sizes): return 3", "not a torch.nn.Module"),
        (
            "def build(sizes): return nn.BatchNorm1d(3, track_running_stats=False)",
            "depends on the batch's other rows",
        ),
        (
            "class build(nn.Identity):\n"
            "    mean = 0\n"
            "    def forward(self, x):\n"
            "        if self.training: self.mean += 0.001 * x.detach().mean(0)\n"
            "        return x - self.mean",
            "training changes more than its parameters",
        ),
        ("def build(sizes): return nn.Flatten(0)", "output has the shape"),
        (
            "class build(nn.Identity):\n"
            "    def forward(self, x): return torch.stack([x[i] for i in range(len(x))])",
            "cannot be exported",
        ),
    ],
)
def test_unfit_model_is_refused_at_the_gateway(toy, make_package, tmp_path, body, cause):
    code = tmp_path / "model.py"
    code.write_text(f"import torch\nfrom torch import nn\n{body}\n")
    with pytest.raises(EdgeflError, match=cause):
        make_package(toy("rows").train_file, name=f"{code}:build")


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("nn.Linear(10**6, 10**6)", None),  # 4 TB, were it ever allocated
        ("nn.Linear(3, int(torch.tensor(500).item()))", 1000),  # which no meta tensor can say
    ],
)
def test_model_that_is_too_large_is_refused(toy, make_package, tmp_path, monkeypatch, body, limit):
    if limit:
        monkeypatch.setattr("edgefl_models.architectures.base.MAX_PARAMETERS", limit)
    code = tmp_path / "model.py"
    code.write_text(f"import torch\nfrom torch import nn\ndef build(sizes): return {body}")
    with pytest.raises(EdgeflError, match="parameters and needs about"):
        make_package(toy("regress").train_file, name=f"{code}:build")
