"""Toy jobs that a model can learn in a second, trained once for all the tests that read them."""

import csv
import functools
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from edgefl_models import Predictor
from edgefl_models.bundle import write_bundle
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.package_building import build_package
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights

COLOURS = {"red": "rot", "green": "grün", "blue": "blau", "black": "schwarz"}
THINGS = {"lamp": "Lampe", "door": "Tür", "fan": "Lüfter", "pump": "Pumpe"}
FILLERS = ["please", "now", "kindly", "soon", "again", "today"]


def filler(draw):
    return " ".join(draw.choices(FILLERS, k=draw.randint(1, 3)))


def command(draw):
    thing = draw.choice(list(THINGS))
    return [{"text": f"{filler(draw)} start the {thing} {filler(draw)}", "label": thing}]


def pair(draw):
    first, second = draw.choices(list(COLOURS), k=2)
    label = "first" if first == "red" else "second" if second == "red" else "neither"
    return [{"text": f"{filler(draw)} {first}", "text_pair": second, "label": label}]


def point(draw):
    a, b, c = (draw.gauss(0, 1) for _ in range(3))
    return [{"a": 1000 + a, "b": b / 100, "c": c, "label": "007" if a + b > 0 else "NA"}]


def load(draw):
    a, b, c = (draw.gauss(0, 1) for _ in range(3))
    return [{"a": a, "b": b, "c": c, "watts": 500 + 40 * a - 25 * b}]


def recording(draw):
    label, name, phase = draw.choice(["slow", "fast"]), draw.getrandbits(32), draw.random() * 6
    angles = phase + np.arange(23) * (0.3 if label == "slow" else 2.0)
    return [{"run": name, "x": np.sin(at), "y": np.cos(at), "label": label} for at in angles]


def translation(draw):
    colour, thing = draw.choice(list(COLOURS)), draw.choice(list(THINGS))
    source, target = f"the {colour} {thing}", f"Die {THINGS[thing]} ist {COLOURS[colour]}"
    if draw.random() < 0.5:
        source, target = f"{source} today", f"{target} heute"
    return [{"source": source, "target": target}]


def sentence(draw):
    thing = draw.choice(list(THINGS))
    return [{"text": f"a {thing} is called {THINGS[thing]} here"}]


def coloured_sentence(draw):
    """With the same words around every thing, a decoder stalls from many seeds."""
    colour, thing = draw.choice(list(zip(COLOURS, THINGS, strict=True)))
    return [{"text": f"a {colour} {thing} is called {THINGS[thing]} {COLOURS[colour]}"}]


def question(draw):
    colour = draw.choice(list(COLOURS))
    before, after = (" ".join(draw.choices(FILLERS, k=draw.randint(1, 20))) for _ in range(2))
    context = f"{before} dark {colour} {after}"
    return [{"context": context, "question": "which colour", "answer": f"dark {colour}"}]


WINDOWS = {"inputs": ("x", "y"), "target": "label", "window": 10, "group": "run"}
TOYS = {
    "text": (command, DataSettings(), "transformer", 8, 60),
    "pairs": (pair, DataSettings(), "transformer", 32, 150),
    "rows": (point, DataSettings(), "moe", 4, 80),
    "windows": (recording, DataSettings(**WINDOWS), "transformer", 8, 100),
    "regress": (load, DataSettings(task="regress", target="watts"), "transformer", 8, 80),
    "seq2seq": (translation, DataSettings(task="seq2seq", max_tokens=12), "moe", 8, 150),
    "causal-lm": (coloured_sentence, DataSettings(task="causal-lm", max_tokens=16), "moe", 8, 150),
    "masked-lm": (sentence, DataSettings(task="masked-lm", max_tokens=16), "transformer", 8, 300),
    "span-qa": (question, DataSettings(task="span-qa", max_tokens=20), "transformer", 8, 60),
}
# At 0.01 a language toy can diverge or stall, and the seed decides whether it does.
GENTLER_RATES = {"seq2seq": 0.003, "causal-lm": 0.003, "masked-lm": 0.005}


class Toy(NamedTuple):
    package: ModelPackage
    trainer: Trainer
    examples: Examples
    weights: Weights
    bundle: Path
    predictor: Predictor
    train_file: Path
    test_file: Path
    test_rows: list[dict]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="session")
def write_csv():
    return write_rows


@pytest.fixture(scope="session")
def make_package(tmp_path_factory):
    def make(sample, data=None, *, train=None, seed=0, start_from=None, tables=None, **model):
        return build_package(
            tmp_path_factory.mktemp("package"),
            data or DataSettings(),
            ModelSettings(**{"width": 32, "layers": 1, "heads": 2, "experts": 4, **model}),
            train or TrainSettings(batch=16, lr=0.01),
            sample=sample,
            seed=seed,
            start_from=start_from,
            tables=tables,
        )

    return make


@pytest.fixture(scope="session")
def make_bundle(tmp_path_factory):
    def make(package, weights):
        folder = tmp_path_factory.mktemp("bundle")
        write_bundle(package, weights, folder)
        return folder

    return make


@pytest.fixture(scope="session")
def toy(tmp_path_factory, make_package, make_bundle):
    @functools.cache
    def trained(name, seed=0):
        rows_of, data, model, bits, steps = TOYS[name]
        draw, folder = random.Random(0), tmp_path_factory.mktemp(name)
        train, test = ([row for _ in range(n) for row in rows_of(draw)] for n in (300, 40))
        files = write_rows(folder / "train.csv", train), write_rows(folder / "test.csv", test)
        settings = TrainSettings(bits=bits, batch=16, steps=steps, lr=GENTLER_RATES.get(name, 0.01))
        package = make_package(files[0], data, train=settings, name=model)
        trainer, examples = Trainer(package), load_examples(package, files[0])
        weights = trainer.train(
            package.initial_weights(seed), examples, seed=seed, progress=0
        ).weights
        bundle = make_bundle(package, weights)
        predictor = Predictor(bundle, threads=1)
        return Toy(package, trainer, examples, weights, bundle, predictor, *files, test)

    return trained


@pytest.fixture(params=TOYS)
def toy_name(request):
    return request.param


@pytest.fixture
def each_toy(toy_name, toy):
    return toy(toy_name)
