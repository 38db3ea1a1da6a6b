"""Models from the Hugging Face Hub, quantized and served. Each is skipped if it cannot be had."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from edgefl_models.serving.sessions import Sessions
from edgefl_models.settings import DataSettings, TrainSettings
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.generation import empty_past

pytestmark = pytest.mark.slow

TEXT = "The pump in the north field stopped last night, so we drove out and replaced its fuse."


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("FacebookAI/roberta-base", "masked-lm"),
        ("FacebookAI/xlm-roberta-base", "masked-lm"),
        ("Qwen/Qwen2.5-0.5B-Instruct", "causal-lm"),
        ("Qwen/Qwen3-0.6B", "causal-lm"),
    ],
)
def test_its_bundle_picks_the_tokens_that_transformers_does(name, task, make_package, make_bundle):
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    # This also compares its tokens and its float32 outputs.
    package = make_package(None, DataSettings(task=task), train=TrainSettings(), name=f"hf:{name}")
    sessions = Sessions(make_bundle(package, package.initial_weights(0)), threads=1)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="np").input_ids
    inputs = {"ids": ids, "mask": ids >= 0, "positions": np.arange(ids.size)}
    ours = sessions.run(GRAPH_FILE, inputs | empty_past(sessions, 1))[0].reshape(ids.size, -1)

    kind = "AutoModelForMaskedLM" if task == "masked-lm" else "AutoModelForCausalLM"
    with torch.no_grad():
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        theirs = model(torch.from_numpy(ids)).logits[0].numpy()
    assert (ours.argmax(1) == theirs.argmax(1)).mean() >= 0.8
