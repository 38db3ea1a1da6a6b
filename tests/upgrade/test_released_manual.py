"""Every example in the released manual runs on this code, or has its upgrade step."""

import json
import random
import re
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from typer.main import get_command

from deployment import UNMASKED, in_process, passphrase_option, write_rows
from edgefl.cli import app
from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from upgrade.installs import CURRENT, REPOSITORY, output_of
from upgrade.mixed_fleet import MixedFleet

pytestmark = pytest.mark.slow

CHANGELOG = REPOSITORY / "CHANGELOG.md"
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
STILL_IN_EDGEFL_BENCH = {
    *("train", "serve", "flower", "flower-round", "flower-intents", "superlink-round"),
    "slow-links",
}
SMALL = "rounds=2 train.steps=2 model.width=16 simulate.workers=1"
SMALL_JOB = """
rounds = 3
data = { train = "commands.csv", inputs = ["text"], target = "label" }
model = { width = 16, layers = 1 }
train = { steps = 2 }
simulate = { devices = 2, workers = 1 }
"""


class Manual:
    def __init__(self, source):
        files = [source / "README.md", *sorted(source.glob("docs/*.md"))]
        self.pages = {file.name: file.read_text() for file in files}

    def blocks(self, *languages, page=None):
        texts = [self.pages[page]] if page else self.pages.values()
        found = (block for text in texts for block in BLOCK.findall(text))
        return [textwrap.dedent(code) for language, code in found if language in languages]

    def commands(self, page=None):
        """The arguments of each `edgefl` line in a code block, up to any comment or redirection."""
        text = "".join(self.blocks("", "sh", "ini", page=page))
        joined = re.sub(r"\\\n|\n +(?=\[--)", " ", text)
        lines = re.findall(r"(?:^|/bin/)edgefl ([^#<&\n]*)", joined, re.MULTILINE)
        return [shlex.split(line) for line in lines]

    def mentions(self):
        """The commands in running text, which often leave out `edgefl` or their arguments."""
        prose = BLOCK.sub("", "".join(self.pages.values()))
        spans = [span.split() for span in re.findall(r"`([^`]+)`", prose)]
        named = [words for words in spans if words[0] in ("edgefl", "gateway", "device")]
        return [words[words[0] == "edgefl" :] for words in named]


@pytest.fixture(scope="module")
def manual(released):
    return Manual(released.source)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working folder with the files that the examples name."""
    draw = random.Random(0)
    texts = [
        (f"please {verb} the {draw.choice(['lamp', 'fan', 'pump'])} {draw.randrange(100)}", verb)
        for verb in ["start", "stop"] * 60
    ]
    rows = "".join(f"{text},{label}\n" for text, label in texts)
    for name in ("commands", "new", "rows", "questions", "sample", "all", "test"):
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{rows}")
    (tmp_path / "sentences.txt").write_text("".join(f"{text}\n" for text, _ in texts))
    (tmp_path / "job.toml").write_text(SMALL_JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


def edgefl(*arguments):
    return output_of(*CURRENT.edgefl, *arguments)


def run_small(arguments):
    small = [f"--set={setting}" for setting in SMALL.split()] if arguments[0] == "simulate" else []
    try:
        return edgefl(*arguments, *small)
    except AssertionError as error:
        assert names_the_upgrade_step(error), error
        return edgefl(*arguments, *small, f"--set={UNMASKED}")


def names_the_upgrade_step(error):
    step = "privacy.secure_sum = false"
    return step in str(error) and step in CHANGELOG.read_text()


def run_python(code):
    return output_of(*CURRENT.python, "-c", code)


def find_command(words):
    """The command that the first words name, and the other words."""
    command = get_command(app)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"no command {words[0]} in {command.name}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def check_loads(*arguments):
    """`simulate` checks the whole job before it opens the data, which is not there."""
    with pytest.raises(EdgeflError) as refusal:
        in_process("simulate", *arguments, "--train", "absent.csv")
    if retired := re.search(r'exchange.codec is "(rows|grid|coarse)"', str(refusal.value)):
        assert f"`{retired[1]}`" in CHANGELOG.read_text()
    elif names_the_upgrade_step(refusal.value) and f"--set={UNMASKED}" not in arguments:
        check_loads(*arguments, f"--set={UNMASKED}")
    else:
        refusal.match(r"absent\.csv")


def test_every_command_and_option_still_exists(manual):
    lines = manual.commands() + manual.mentions()
    assert len(lines) > 100
    for line in lines:
        command, words = find_command(line)
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        assert set(re.findall(r"--[a-z-]+", " ".join(words))) <= known, line


def test_every_whole_command_line_still_parses(manual):
    whole = [line for line in manual.commands() if not re.search(r"\[[-A-Z]|\.\.\.", str(line))]
    assert len(whole) > 40
    for line in whole:
        command, words = find_command(line)
        command.make_context(command.name, words)


def test_every_benchmark_is_where_it_was_or_has_its_upgrade_step(released):
    def names(*command):
        refusal = subprocess.run([*command, "?"], capture_output=True, text=True, cwd=REPOSITORY)
        return set(re.findall(r"[\w.-]*\w", refusal.stderr.partition("Choose from:")[2]))

    moved = names(*released.edgefl, "bench") - names(*CURRENT.edgefl, "bench")
    assert "intents" in moved and not moved & STILL_IN_EDGEFL_BENCH
    assert moved <= names(CURRENT.python[0], "-m", "benchmarks")
    assert "python -m benchmarks" in CHANGELOG.read_text()


def test_every_job_file_still_loads(manual, workspace):
    jobs = manual.blocks("toml")
    assert len(jobs) > 10
    for job in jobs:
        fragment_of = 'method = "split"\n' if job.startswith("[split]") else ""
        Path("example.toml").write_text(fragment_of + job)
        check_loads("example.toml")


def test_every_job_key_still_takes_the_values_that_it_took(released, workspace):
    with pytest.raises(EdgeflError, match="no_such_key"):  # else `check_loads` would prove nothing
        in_process("simulate", "--set=train.no_such_key=1", "--train", "absent.csv")
    script = Path(__file__).with_name("released_settings.py")
    accepted = json.loads(output_of(*released.python, script))
    assert len(accepted) > 80
    assert [key for key, examples in accepted.items() if not examples] == []
    for examples in accepted.values():
        for settings in examples:
            check_loads(*(f"--set={setting}" for setting in settings))


@pytest.mark.parametrize(
    "page", ["README.md", "bad-devices.md", "compression.md", "from-flower.md"]
)
def test_simulations_still_run(manual, workspace, page):
    for line in manual.commands(page):
        if line[0] != "bench":
            run_small(line)
    assert json.loads(Path("edgefl-out/report.json").read_text())["rounds"][-1]["round"] == 2


def test_split_pretraining_still_starts_a_classifier(manual, workspace):
    pretrain, classify, *_ = manual.commands("split.md")
    run_small(pretrain)
    run_small(classify)
    assert json.loads(Path("edgefl-out/report.json").read_text())["metric"] == "accuracy"


def test_parcels_and_backups_still_go_as_described(manual, workspace, broker):
    job = "--job=job.toml", "--sample=sample.csv", "--set=method=one-shot"
    edgefl("gateway", "init", "fleet", *job, "--broker", broker.url)
    for line in manual.commands("one-shot.md"):
        if line[:2] == ["device", "pack"]:
            edgefl("device", "allow", "pi", "model")  # its upgrade step
        answers = edgefl(*(word.replace("pi.token", "tokens/pi.token") for word in line))
    assert len(answers.splitlines()) >= 120

    step = passphrase_option(workspace)
    assert "--passphrase-file" in CHANGELOG.read_text()
    for line in manual.commands("operations.md"):
        if line[1] in ("backup", "restore"):
            edgefl(*("fleet" if word == "DIR" else word for word in line), step)
    assert json.loads(edgefl("gateway", "status", "NEW_DIR", "--json"))["release"] == 1


@pytest.mark.parametrize("made_by", ["released", "current"])
def test_serving_examples_still_answer(manual, workspace, released, made_by):
    maker = released if made_by == "released" else CURRENT
    enough = "--set=train.steps=30", "--set=train.lr=0.01"
    output_of(*maker.edgefl, "simulate", "job.toml", *enough, "--out=run")
    shutil.copytree("run/model", "model")
    (line,) = manual.commands("serving.md")
    assert json.loads(edgefl(*line).splitlines()[0])["prediction"] == "start"
    with_edgefl, without = manual.blocks("python", page="serving.md")
    assert run_python(with_edgefl).split()[0] == run_python(without).strip() == "start"
    score = Predictor("model", threads=1).score_file("commands.csv", most=30)
    assert score.metric == "accuracy" and score.value > 0.9 and score.others


def test_adapters_of_a_released_fleet_still_load_in_peft(manual, workspace, broker_kind, released):
    import transformers

    # A tiny model in a folder of the published one's name, which transformers then prefers.
    folder = "sentence-transformers/all-MiniLM-L6-v2"
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] please start stop the"
    vocabulary = {word: index for index, word in enumerate(words.split())}
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    with MixedFleet(workspace, broker_kind, released, ["pi"]) as fleet:
        fleet.job.write_text(*manual.blocks("toml", page="pretrained.md"))
        fleet.sample = shutil.copy("commands.csv", "pi.csv")
        fleet.init("rounds=1")
        fleet.invite()
        fleet.start_all()
        fleet.wait_until_done()
    fleet.gateway.rename("gateway-folder")

    edgefl(*manual.commands("pretrained.md")[0])
    (example,) = manual.blocks("python", page="pretrained.md")
    assert "lora_A" in run_python(f"{example}\nprint(model)")


def test_testing_examples_still_pass(manual, workspace, released):
    with_fixtures, on_each_broker, without_pytest = manual.blocks("python", page="testing.md")
    Path("test_manual.py").write_text(f"import pytest\n{with_fixtures}\n{on_each_broker}")
    shutil.copy(released.source / "docs/examples/test_my_fleet.py", workspace)
    summary = output_of(*CURRENT.python, "-m", "pytest", "-v", "--basetemp=pytest")
    assert "survives_a_bad_link PASSED" in summary and "agree_over_a_bad_link PASSED" in summary
    assert run_python(without_pytest).startswith("mqtt://127.0.0.1:")


def test_rehearsal_still_replays_a_seed(manual):
    (line,) = re.findall(r"^python (.*) SEED$", manual.pages["failures.md"], re.MULTILINE)
    assert output_of(*CURRENT.python, *line.split(), 1).strip()


def test_custom_model_example_still_trains(workspace, released):
    shutil.copy(released.source / "docs/examples/convolution.py", workspace)
    write_rows(workspace / "readings.csv", 300, seed=0)
    job = "model.name=convolution.py:build", "data.window=8", "data.target=side"
    run_small(["simulate", "--train=readings.csv", *(f"--set={setting}" for setting in job)])
    assert json.loads(Path("edgefl-out/report.json").read_text())["trainable_parameters"] > 0
