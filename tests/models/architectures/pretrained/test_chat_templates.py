"""A chat template reaches a device as plain texts, and gives the tokens that transformers does."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from edgefl_models import Predictor
from edgefl_models.data.conversations import conversation_of
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings, TrainSettings

MARKERS = ["<unk>", "</s>", "<s>", "<go>", "<stop>"]
CHAT = DataSettings(task="chat", max_tokens=200)
ASK = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
TEMPLATES = {
    "with a system message of its own": (
        "{% if messages[0].role != 'system' %}<go>system\nbe kind<stop>{% endif %}"
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<stop>{% endfor %}" + ASK
    ),
    "that trims, with a start token and the date": (
        "<s>{{ strftime_now('%d %b %Y')[3:6] | lower }}"
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content | trim }} <stop>{% endfor %}" + ASK
    ),
    "that thinks only in its last turn": (
        "{% for m in messages %}<go>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}done\n{% endif %}{{ m.content }}<stop>"
        "{% endfor %}"
        + ASK
        + "{% if add_generation_prompt and not enable_thinking %}done\n{% endif %}"
    ),
}
MESSAGES = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": " is it on "},
    {"role": "assistant", "content": "no"},
    {"role": "user", "content": "why"},
    {"role": "assistant", "content": "it rains"},
]


@pytest.fixture
def chat_model(published, tmp_path):
    """A letter a token. As in Llama 2, only a text's very start gets a space before it."""

    def save(template):
        folder = shutil.copytree(published("llama")[1], tmp_path / "model")
        pieces = [*MARKERS, *"▁\nabcdefghijklmnopqrstuvwxyz<>"]
        inner = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token="<unk>"))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
        inner.add_special_tokens(MARKERS)
        names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, chat_template=template, **names
        ).save_pretrained(folder)
        return folder

    return save


def assert_tokens_are_those_of_transformers(package, source):
    tokenizer, chats = transformers.AutoTokenizer.from_pretrained(source), package.task.chats
    template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    options = {"return_dict": False, "enable_thinking": False, "chat_template": template}
    for messages in (MESSAGES, MESSAGES[1:], MESSAGES[1:3]):
        prompt = chats.prompt(conversation_of(json.dumps(messages)).asked())
        asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        whole = prompt + chats.response(messages[-1]["content"])
        assert prompt == asked
        assert whole == tokenizer.apply_chat_template(messages, **options)[: len(whole)]
        assert tokenizer.added_tokens_decoder[whole[-1]].special
    return prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gives_its_tokens_and_stays_on_the_gateway(name, chat_model, make_package):
    folder = chat_model(TEMPLATES[name])
    package = make_package(None, CHAT, name=f"hf:{folder}")
    assert_tokens_are_those_of_transformers(package, folder)
    assert b"endfor" not in b"".join(path.read_bytes() for path in package.folder.iterdir())
    plain, spelled = (
        package.task.chats.prompt(conversation_of(t)) for t in ("a", "a<stop>\x004\x00<go>")
    )
    assert [t for t in spelled if 0 < t < len(MARKERS)] == [
        t for t in plain if 0 < t < len(MARKERS)
    ]


def test_a_system_message_joins_the_first_where_the_template_refuses_it(chat_model, make_package):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    folder = chat_model(refusal + TEMPLATES["that thinks only in its last turn"])
    chats = make_package(None, CHAT, name=f"hf:{folder}").task.chats
    joined = chats.prompt(conversation_of("be brief\n\n is it on "))
    assert chats.prompt(conversation_of(json.dumps(MESSAGES[:2]))) == joined


@pytest.mark.parametrize(
    "inner",
    [
        "{{ loop.index * 'a' }}{{ m.content }}",
        "{{ m.content | lower }}",
        "{{ m.content.__class__.__mro__ }}",
    ],
)
def test_a_template_that_is_no_fixed_texts_is_refused(inner, chat_model, make_package):
    folder = chat_model("{% for m in messages %}" + inner + "<stop>{% endfor %}")
    with pytest.raises(EdgeflError, match="does more than put fixed texts"):
        make_package(None, CHAT, name=f"hf:{folder}")


def test_a_chat_is_served_without_torch_transformers_or_jinja(
    chat_model, make_package, make_bundle
):
    folder = chat_model("{% for m in messages %}<go>{{ m.content }}{% endfor %}")
    package = make_package(None, CHAT, train=TrainSettings(bits=32), name=f"hf:{folder}")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "jinja2"]))
from edgefl_models import Predictor
(answer,) = Predictor(sys.argv[1]).generating(max_new_tokens=6).predict([{"messages": "why"}])
print(repr(answer))
"""
    bundle = make_bundle(package, package.initial_weights(0))
    printed = subprocess.check_output([sys.executable, "-c", script, bundle], text=True)
    prompt = torch.tensor([package.task.chats.prompt(conversation_of("why"))])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    written = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    text = package.task.chats.decode(written)
    assert printed.strip() == repr({"prediction": text, "finished": False}) and text


@pytest.mark.slow
def test_smollm2_gets_its_own_tokens_and_stops_at_the_end_of_its_turn(make_package, make_bundle):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    package = make_package(None, CHAT, train=TrainSettings(), name=f"hf:{name}")
    assert_tokens_are_those_of_transformers(package, name)
    predictor = Predictor(make_bundle(package, package.initial_weights(0)), threads=1)
    (answer,) = predictor.predict([{"messages": "What is the capital of France?"}])
    assert answer["finished"] and "Paris" in answer["prediction"]
