"""Made-up pictures and sounds that a model learns in a second, and tiny encoders for them."""

import io

import numpy as np
import soundfile
from PIL import Image

STRIPES = ("across", "down")
PITCHES = {"low": 300, "high": 1500}


def stripes(label, random, size=(40, 30)):
    rows, columns = np.indices(size[::-1])
    phase = (rows if label == "across" else columns) * 0.5 + random.uniform(0, 6)
    light = 128 + 90 * np.sin(phase)[..., None] + random.normal(0, 10, (*size[::-1], 3))
    return Image.fromarray(light.clip(0, 255).astype(np.uint8))


def tone(label, random, seconds=0.5, rate=8000):
    time = np.arange(round(seconds * rate)) / rate
    pitch = PITCHES[label] * random.uniform(0.9, 1.1)
    return 0.3 * np.sin(2 * np.pi * pitch * time) + random.normal(0, 0.01, len(time))


def picture_bytes(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sound_bytes(samples, rate=8000, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def example(modality, label, random):
    if modality == "image":
        return picture_bytes(stripes(label, random))
    return sound_bytes(tone(label, random))


def labels_of(modality):
    return STRIPES if modality == "image" else tuple(PITCHES)


def write_classes(folder, modality, count, seed=0):
    """A folder for each label, with `count` files in each."""
    random = np.random.default_rng(seed)
    for label in labels_of(modality):
        (folder / label).mkdir(parents=True)
        for number in range(count):
            name = f"{number}.png" if modality == "image" else f"{number}.wav"
            (folder / label / name).write_bytes(example(modality, label, random))
    return folder


def write_table(folder, header="file,kind"):
    """A table beside a folder of class folders, which names its files."""
    rows = [f"{f.relative_to(folder.parent)},{f.parent.name}" for f in sorted(folder.glob("*/*"))]
    (table := folder.with_suffix(".csv")).write_text("\n".join([header, *rows, ""]))
    return table


def publish(folder, family):
    """Saves a random model with its processor, and returns both."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "vit":
        config = transformers.ViTConfig(**sizes, intermediate_size=64, image_size=24, patch_size=8)
        model = transformers.ViTForImageClassification(config)
        processor = transformers.ViTImageProcessorPil(size={"height": 24, "width": 24})
    elif family == "dinov2":
        config = transformers.Dinov2Config(**sizes, mlp_ratio=2, image_size=35, patch_size=7)
        model = transformers.Dinov2Model(config)
        processor = transformers.BitImageProcessorPil(
            size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
        )
    else:
        both = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
        config = transformers.WhisperConfig(
            **{f"{part}_{key}": both[key] for part in ("encoder", "decoder") for key in both},
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
            decoder_start_token_id=0,
            d_model=32,
            vocab_size=8,
            max_source_positions=50,
            begin_suppress_tokens=None,
        )
        model = transformers.WhisperForConditionalGeneration(config)
        processor = transformers.WhisperFeatureExtractor(chunk_length=1)
    for tensor in model.parameters():  # so that no bias or scale is one that changes nothing
        spread = 0.2 if tensor.ndim == 1 or tensor.shape[0] == 1 else tensor[0].numel() ** -0.5
        tensor.data += spread * torch.randn_like(tensor)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def write_plates(folder, good, stained):
    """Grey plates. A stain lies in the top right of three by three patches."""
    random = np.random.default_rng(good)
    for label, count in (("good", good), ("stain", stained)):
        (folder / label).mkdir(parents=True)
        for number in range(count):
            plate = random.normal(random.uniform(170, 200), 6, (24, 24, 3))
            if label == "stain":
                plate[1:7, 17:23] = (120, 30, 0)
            Image.fromarray(plate.astype(np.uint8)).save(folder / label / f"{number}.png")
    return folder
