import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file
from torch.testing import assert_close

from edgefl_models.errors import EdgeflError
from edgefl_models.export.peft import export_adapters
from edgefl_models.training.optimizer import load_weights
from edgefl_models.training.trainer import Trainer


@pytest.mark.parametrize(
    ("name", "task", "kind"),
    [
        ("bert", "classify", "AutoModel"),
        ("distilbert", "masked-lm", "AutoModelForMaskedLM"),
        ("gpt2", "causal-lm", "AutoModelForCausalLM"),
        ("mixtral", "causal-lm", "AutoModelForCausalLM"),
        ("t5", "seq2seq", "AutoModelForSeq2SeqLM"),
    ],
)
def test_peft_loads_the_adapters_and_gives_the_same_outputs(
    name, task, kind, package_of, published, batch, tmp_path
):
    package, (ids, mask) = package_of(name, task, bits=32, lora_rank=3), batch
    random = np.random.default_rng(0)
    weights = {
        key: random.normal(0, 0.1, shape).astype("f") for key, shape in package.shapes.items()
    }
    export_adapters(package, weights, tmp_path)

    base = getattr(transformers, kind).from_pretrained(published(name)[1])
    targets = {"decoder_input_ids": ids} if task == "seq2seq" else {}
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)(ids, mask.long(), **targets)[0]

    network = Trainer(package).network
    load_weights(network, package.spec, weights)
    model = network.backbone
    ours = model.encode(ids, mask)
    if task == "seq2seq":
        ours, _ = model.decode(ids, mask, None, model.remember(ours, mask), mask)
    if task == "classify":
        head = load_file(tmp_path / "head.safetensors")
        assert np.array_equal(head["head.weight"], weights["head.weight"])
    else:
        ours = model.logits(ours)
    assert_close(ours[mask], theirs[mask], atol=2e-4, rtol=1e-4)


def test_a_job_without_adapters_has_none_to_export(package_of, tmp_path):
    package = package_of("bert", "classify", only="head")
    with pytest.raises(EdgeflError, match="without adapters"):
        export_adapters(package, package.initial_weights(0), tmp_path)
