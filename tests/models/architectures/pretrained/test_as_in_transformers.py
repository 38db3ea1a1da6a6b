"""A published model reads, computes and writes as it does in transformers, or it is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.testing import assert_close

from edgefl_models import Predictor
from edgefl_models.architectures.base import Runtime
from edgefl_models.architectures.pretrained import architecture, families
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import NO_TARGET
from edgefl_models.modalities.text.encoding import TextEncoder
from edgefl_models.package import load_examples
from edgefl_models.settings import DataSettings, TrainSettings

MARKERS = ["<unk>", "</s>", "<s>", "<|end|>"]
LANGUAGE = DataSettings(task="causal-lm", max_tokens=16)
FLOATS = TrainSettings(bits=32)


@pytest.fixture
def copy_of(published, tmp_path):
    return lambda name: shutil.copytree(published(name)[1], tmp_path / name)


@pytest.fixture
def llama_2(copy_of):
    """With a start token, and with a word's space as a part of its token."""
    folder, words = copy_of("llama"), [*MARKERS, *(f"▁w{index}" for index in range(44))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    inner.add_special_tokens(MARKERS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    return folder


def generated(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (ids,) = model.generate(tokenizer(prompt, return_tensors="pt").input_ids, max_new_tokens=8)
    return ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True)


def logits_of(prepared, ids):
    model = architecture.load(*prepared, "decoder", Runtime())
    for tensor in model.parameters():
        tensor.data.zero_()
    return model.logits(model.decode(ids, None)[0])


def test_a_prompt_gets_its_start_token_and_the_answer_its_space(
    llama_2, make_package, make_bundle, write_csv, tmp_path
):
    sample = write_csv(tmp_path / "rows.csv", [{"text": "w1 w2 w3 " * 9}])
    package = make_package(sample, LANGUAGE, train=FLOATS, name=f"hf:{llama_2}")
    predictor = Predictor(make_bundle(package, package.initial_weights(0)))
    for prompt in ("w1 w2", "w30"):
        (answer,) = predictor.predict([{"text": prompt}])
        assert answer["prediction"].startswith(" w")
        assert prompt + answer["prediction"] == generated(llama_2, prompt)[1]

    batch = next(iter(load_examples(package, sample).batches(2)))
    assert batch["ids"].shape[1] == 16
    assert (batch["ids"][:, 0] == 2).all() and (batch["target"][:, 0] == NO_TARGET).all()
    assert (batch["target"][0, 1:-1] == batch["ids"][0, 2:]).all()


def test_a_marker_is_one_token_and_any_end_token_stops_the_answer(
    llama_2, make_package, make_bundle, write_csv, tmp_path
):
    prompt = "w1<|end|>w2"
    ids, _ = generated(llama_2, prompt)
    (llama_2 / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, ids[4]]}))
    sample = write_csv(tmp_path / "rows.csv", [{"text": prompt}])
    package = make_package(sample, LANGUAGE, train=FLOATS, name=f"hf:{llama_2}")
    assert package.task.encoder.pieces(prompt).ids == ids[1:4] == [5, 3, 6]
    predictor = Predictor(make_bundle(package, package.initial_weights(0)))
    assert ids[4] > 3 and predictor.predict([{"text": prompt}]) == [{"prediction": ""}]


def test_a_chat_model_reads_markers_that_the_sample_lacks(llama_2, prepare):
    def ids():
        return TextEncoder(*prepare(llama_2, "decoder")).pieces("<|end|>").ids

    assert ids() == [0]
    (llama_2 / "chat_template.jinja").write_text("{{ messages[0].content }}<|end|>")
    assert ids() == [3]


def test_an_encoder_on_plain_text_needs_no_feature(published, prepare):
    assert not prepare(published("bert")[1])[1].features


def test_either_tensor_of_a_tied_pair_is_enough(published, copy_of, prepare, batch):
    model, folder = published("gpt2")[0], copy_of("gpt2")
    save_model(model, folder / "model.safetensors", {"format": "pt"})
    assert "transformer.wte.weight" not in load_file(folder / "model.safetensors")
    ours = logits_of(prepare(folder, "decoder", bits=32), batch[0])
    assert_close(ours, model(batch[0]).logits, atol=1e-4, rtol=1e-4)


def add_adapter(folder, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("llama", {"target_modules": ["k_proj"], "use_rslora": True, "modules_to_save": ["norm"]}),
    ],
)
def test_an_adapter_beside_the_base_is_merged(name, options, published, copy_of, prepare, batch):
    folder, ids = copy_of(name), batch[0]
    theirs = add_adapter(folder, **options)(ids).logits
    assert not torch.allclose(theirs, published(name)[0](ids).logits, atol=0.01)
    assert_close(logits_of(prepare(folder, "decoder", bits=32), ids), theirs, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_cannot_be_merged_is_refused(copy_of, prepare):
    folder = copy_of("llama")
    add_adapter(folder, target_modules=["q_proj"])
    path = folder / "adapter_model.safetensors"
    save_file({key.replace("layers", "h"): each for key, each in load_file(path).items()}, path)
    with pytest.raises(EdgeflError, match=r"finds no .* in its adapter"):
        prepare(folder, "decoder")
    path.rename(folder / "adapter_model.bin")
    with pytest.raises(EdgeflError, match="pickled weights are never opened"):
        prepare(folder, "decoder")


@pytest.mark.parametrize(("name", "role"), [("mixtral", "decoder"), ("t5", "encoder-decoder")])
def test_a_model_in_16_bits_is_compared_in_float32(name, role, copy_of, published, prepare):
    folder = copy_of(name)
    type(published(name)[0]).from_pretrained(folder).bfloat16().save_pretrained(folder)
    assert (prepare(folder, role)[0] / "base.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "role"), [("bert", "encoder"), ("gpt2", "decoder"), ("t5", "encoder-decoder")]
)
def test_other_outputs_than_in_transformers_are_refused(
    name, role, published, prepare, monkeypatch
):
    family = families.FAMILIES[name]

    def misread(config):
        layout = family.layout(config)
        return architecture.replace(layout, scaled_attention=not layout.scaled_attention)

    monkeypatch.setitem(families.FAMILIES, name, family._replace(layout=misread))
    with pytest.raises(EdgeflError, match="than in transformers: its outputs differ"):
        prepare(published(name)[1], role)


@pytest.mark.parametrize(
    ("lost", "reason"), [({"start": ()}, "other tokens"), ({"spaced": False}, "it writes")]
)
def test_other_tokens_or_text_than_in_transformers_are_refused(
    lost, reason, llama_2, make_package, write_csv, tmp_path, monkeypatch
):
    found = architecture._special_tokens
    monkeypatch.setattr(
        architecture, "_special_tokens", lambda *a: architecture.replace(found(*a), **lost)
    )
    sample = write_csv(tmp_path / "rows.csv", [{"text": "w1 w2"}])
    with pytest.raises(EdgeflError, match=reason):
        make_package(sample, LANGUAGE, name=f"hf:{llama_2}")


def save_classifier(folder, labels):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, id2label=dict(enumerate(labels)), initializer_range=0.3, pad_token_id=0
    )
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "gpt2"])
def test_a_classifier_with_the_labels_of_the_job_keeps_its_head(
    name, copy_of, data_of, make_package, make_bundle
):
    folder, (data, sample) = copy_of(name), data_of("classify")
    labels = ["KIND 2", "KIND 0", "KIND 1"]
    model = save_classifier(folder, labels)
    package = make_package(sample, data, train=FLOATS, name=f"hf:{folder}")
    predictor = Predictor(make_bundle(package, package.initial_weights(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in ("w1 w2 w3", "w20", "w11 w12"):
        chances = model(tokenizer(text, return_tensors="pt").input_ids).logits[0].softmax(0)
        (answer,) = predictor.predict([{"text": text}])
        assert answer["prediction"] == labels[chances.argmax()].lower()
        assert answer["confidence"] == pytest.approx(chances.max().item(), abs=2e-3)


def test_a_classifier_with_other_labels_starts_a_new_head(copy_of, data_of, make_package, caplog):
    folder, (data, sample) = copy_of("bert"), data_of("classify")
    save_classifier(folder, ["red", "green", "blue"])
    assert not make_package(sample, data, name=f"hf:{folder}").spec.features
    assert "a head for the labels red, green, blue" in caplog.text
