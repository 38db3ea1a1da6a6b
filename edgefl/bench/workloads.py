"""The models and texts of the training and serving benchmarks."""

import csv
import random
import shutil
from pathlib import Path

from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings

MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M"

_TOPICS = "alarm bank car dinner flight garden hotel light music phone rain train"
_FILLERS = "a about can could for help i is it me my need now please tell the to today what you"


def copy_data(data_dir: Path | None, names: dict[str, str], folder: Path) -> str:
    """Copies each file of the data folder to its new name, or makes one up. Says which."""
    for name, source in names.items():
        if data_dir is None:
            _make_up(folder / name)
        elif (data_dir / source).is_file():
            shutil.copyfile(data_dir / source, folder / name)
        else:
            raise EdgeflError(f"{data_dir / source} is missing. Check --data-dir, or leave it out.")
    return "made up" if data_dir is None else ", ".join(names.values())


def _make_up(path: Path) -> None:
    """Requests of 11 +- 3.5 tokens, like CLINC150's, labelled with the topic that each names."""
    draw, rows = random.Random(path.name), []
    for topic in draw.choices(_TOPICS.split(), k=2000):
        words = [topic, *draw.choices(_FILLERS.split(), k=round(draw.gammavariate(5.2, 1.54)))]
        rows.append((" ".join(draw.sample(words, len(words))), topic))
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("text", "label"), *rows])
        else:
            file.writelines(f"{text}\n" for text, _ in rows)


def intents_package(folder: Path) -> ModelPackage:
    data = DataSettings(task="classify", inputs=("text",), target="label", max_tokens=32)
    return _package(folder, data, MINILM, TrainSettings(batch=32), folder / "train.csv")


def language_package(folder: Path) -> ModelPackage:
    data = DataSettings(task="causal-lm", max_tokens=128)
    return _package(folder, data, SMOLLM, TrainSettings(batch=4), folder / "train.txt")


def _package(
    folder: Path, data: DataSettings, name: str, train: TrainSettings, sample: Path
) -> ModelPackage:
    from edgefl_models.package_building import build_package

    (folder / "kit").mkdir()
    return build_package(
        folder / "kit", data, ModelSettings(name=name), train, sample=sample, seed=0
    )
