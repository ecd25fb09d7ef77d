import io
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from hf_vit.data.preprocess import Preprocessing
from hf_vit.models import ARCHITECTURES
from hf_vit.weights.load import Loaded
from hf_vit.weights.save import save_model

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 210), "green": (40, 200, 60), "red": (210, 50, 40)}
HOSTILE = "<img src=x onerror=document.title=1>"
_VIT = {"patch_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = {
    "vit": _VIT,
    "linformer": _VIT | {"k": 5},
    "swin": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    "vt": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_tokens": 4},
}
# Each architecture, and the options that change one the most.
_REGISTERS = {"num_register_tokens": 3, "antialias_positions": True}
_POOLED = {"class_token": False, "attention_pool": True, "pooling": "attention"}
DESIGNS = {name: (name, {}) for name in ARCHITECTURES} | {
    "hybrid": ("vit", {"conv_stem": [32]}),
    "registers": ("vit", _REGISTERS | {"pre_norm": True, "activation": "quick_gelu"}),
    "pooled": ("vit", _POOLED | {"activation": "gelu_tanh"}),
    "rotary": ("vit", _REGISTERS | {"positions": "rotary", "activation": "swiglu"}),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
STOCK = {
    "vit": {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 40,
    },
    "dinov2": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    "swin": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]},
}


def stock_checkpoint(kind, folder, auto=transformers.AutoModelForImageClassification, **changes):
    config = transformers.AutoConfig.for_model(kind, image_size=32, **STOCK[kind] | changes)
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model


def tiny_model(design, labels=tuple(COLOURS), **changes):
    """Its weights are large enough for every part to show in the output."""
    architecture, options = DESIGNS[design]
    kind, names = ARCHITECTURES[architecture], dict(enumerate(labels))
    fields = TINY[architecture] | options | {"image_size": 32, "id2label": names} | changes
    torch.manual_seed(0)
    model = kind(kind.config_class(**fields)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_tiny(architecture, folder, preprocessing=None, **changes):
    model = tiny_model(architecture, **changes)
    save_model(Loaded(model, preprocessing or Preprocessing((32, 32))), folder)
    return folder


def picture(colour=(128, 128, 128), seed=0, size=(40, 36)):
    noise = np.random.default_rng(seed).integers(-35, 35, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def class_folders(root, count, seed=0, names=tuple(COLOURS)):
    for place, (name, colour) in enumerate(zip(names, COLOURS.values(), strict=False)):
        (root / name).mkdir(parents=True)
        for index in range(count):
            picture(colour, (seed, place, index)).save(root / name / f"{index}.png")
    return root


def save_slide(file, image, mpp=None, **options):
    """As a pyramidal TIFF."""
    import tifffile

    file.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(file) as writer:
        for level in (1, 4):
            dots_a_cm = 1e4 / mpp / level if mpp else 72
            scale = {"resolution": (dots_a_cm, dots_a_cm), "resolutionunit": "CENTIMETER"}
            pixels, form = np.asarray(image.reduce(level)), {"compression": "zlib"} | options
            writer.write(pixels, tile=(256, 256), subfiletype=int(level > 1), **scale, **form)
    return file


def write_files(root, files):
    """A name alone becomes an image unlike any other; a pair gives its content."""
    for each in files:
        name, content = each if isinstance(each, tuple) else (each, None)
        if content is None:
            content = encoded(picture(seed=zlib.crc32(name.encode()), size=(8, 8)), "JPEG")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def python(*words, env=None, cwd=None):
    command, env = [sys.executable, *map(str, words)], os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


QUICK = {"effort": "full", "epochs": 2, "batch_size": 8, "lr": 1e-3, "dtype": "float32"}


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def changed(before, after):
    before, after = weights(before), weights(after)
    return {name for name in before if "head" not in name and not before[name].equal(after[name])}


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def connect(url):
    """A client of a demo on loopback.

    By default each request would load the system's certificates, even for plain HTTP, and give up
    after 5 s, which makes a busy machine fail a test.
    """
    from gradio_client import Client

    patient = {"timeout": 120}
    return Client(
        url, verbose=False, analytics_enabled=False, ssl_verify=False, httpx_kwargs=patient
    )
