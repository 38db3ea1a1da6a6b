"""The other side: transformers with PEFT in float32, and its plain dynamically quantized export."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch import Tensor, nn

from benchmarks.media import speed
from edgefl.bench import Figures
from edgefl.bench.measuring import THREADS, time_passes
from edgefl_models.bundle import write_bundle
from edgefl_models.package import ModelPackage
from edgefl_models.settings import PRETRAINED_PREFIX


class _Classifier(nn.Module):
    """The job's encoder with a linear head, on inputs of the job's size."""

    def __init__(self, package: ModelPackage) -> None:
        super().__init__()
        spec, shape = package.spec, package.modality.shape
        source, self.reads_sound = spec.model.name.removeprefix(PRETRAINED_PREFIX), len(shape) == 2
        self.encoder: Any = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(spec.labels))
        # Neither side pays for 30 s of sound, or for stretching the positions in every pass.
        if self.reads_sound:
            self.encoder = encoder = self.encoder.encoder
            encoder.config.max_source_positions = tokens = shape[0] // 2
            table = encoder.embed_positions.weight[:tokens].detach().clone()
            encoder.embed_positions = nn.Embedding.from_pretrained(table)
        else:
            embeddings, patch = self.encoder.embeddings, self.encoder.config.patch_size
            blank = torch.zeros(1, 1 + (shape[0] // patch) ** 2, self.head.in_features)
            table = embeddings.interpolate_pos_encoding(blank, *shape[:2]).detach()
            embeddings.interpolate_pos_encoding = lambda *_: table
        self.eval()

    def forward(self, values: Tensor) -> Tensor:
        states = self.encoder(values.movedim(values.ndim - 1, 1))[0]
        return self.head(states.mean(1) if self.reads_sound else states[:, 0])


def train_peft(folder: Path) -> Figures:
    import peft

    torch.set_num_threads(THREADS)
    model = _Classifier(package := ModelPackage(folder / speed.PACKAGE))
    modules = model.encoder.named_modules()
    adapted = [
        name for name, each in modules if isinstance(each, nn.Linear) and "attention" in name
    ]
    config = peft.LoraConfig(r=package.spec.train.lora_rank, target_modules=adapted)
    model.encoder = peft.get_peft_model(model.encoder, config)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trained, package.spec.train.lr or 0, fused=True)
    values, target = map(torch.from_numpy, speed.made_up_batch(package).values())

    def one_pass() -> None:
        for _ in range(speed.STEPS):
            nn.functional.cross_entropy(model(values), target).backward()
            optimizer.step()
            optimizer.zero_grad()

    return time_passes(one_pass, speed.STEPS * len(target), speed.PASSES)


def prepare_photo(folder: Path) -> Figures:
    colours = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((320, 240)).save(folder / speed.FILE, "JPEG")
    return _prepare(folder, speed.PHOTOS)


def prepare_sound(folder: Path) -> Figures:
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000)
    soundfile.write(folder / speed.FILE, noise, 16_000, format="WAV")
    return _prepare(folder, speed.SOUND)


def _prepare(folder: Path, settings: str) -> Figures:
    """Our bundle has adapters, none of them zero. The plain export stands for merged ones."""
    package = speed.package_in(folder, settings)
    (folder / speed.BUNDLE).mkdir()
    weights = {name: each + np.float32(1e-3) for name, each in package.initial_weights(0).items()}
    write_bundle(package, weights, folder / speed.BUNDLE)
    inputs, floats = (torch.zeros(1, *package.modality.shape),), folder / "float.onnx"
    torch.onnx.export(_Classifier(package), inputs, floats, input_names=["values"], dynamo=False)
    quantize_dynamic(floats, folder / speed.PLAIN)
    return {}
