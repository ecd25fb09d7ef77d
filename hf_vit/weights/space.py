"""The files of a Space. It builds from these alone, with the package beside its app."""

import json
from importlib.metadata import requires, version
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
OWNERS_APP = PACKAGE / "demo/teach"
SHIPPED = (".py", ".yaml", ".html", ".css", ".js")
STATIC_PAGE = ("index.html", "page.js")

APP = '''"""A Hugging Face Space for the models that are listed here."""

from hf_vit.demo.serve import serve

MODELS = [
{lines}]

if __name__ == "__main__":
    serve(MODELS, host=None)  # A Space sets the address to listen on.
'''

README = """---
title: hf-vit
emoji: 🔍
sdk: gradio
sdk_version: {gradio}
python_version: "3.11"
app_file: app.py
models: {models}
---

Classifies an image and shows the evidence. The `hf_vit` folder belongs beside `app.py`, where
`hf-vit push --space` puts it. A private model needs a secret called `HF_TOKEN`.
"""


STATIC_README = """---
title: hf-vit
emoji: 🔍
sdk: static
app_file: index.html
models: {models}
---

Classifies a photo in your browser, and shows which parts of it the answer rests on. The photo is
not uploaded.
"""

CPU_BUILDS = [
    "# PyTorch without its 5 GB of CUDA. On a GPU Space, delete the next line.",
    "--extra-index-url https://download.pytorch.org/whl/cpu",
]


def static_files(model: str) -> dict[str, bytes]:
    """A static Space, but for its model."""
    page = {name: (PACKAGE / "demo/static" / name).read_bytes() for name in STATIC_PAGE}
    return page | {"README.md": STATIC_README.format(models=json.dumps([model])).encode()}


def app_files(models: list[str]) -> dict[str, bytes]:
    """A Gradio Space, but for the package."""
    needed = [line for line in requires("hf-vit") or () if "extra ==" not in line]
    texts = {
        "app.py": APP.format(lines="".join(f"    {json.dumps(name)},\n" for name in models)),
        "README.md": README.format(models=json.dumps(models), gradio=version("gradio")),
        "requirements.txt": "\n".join(CPU_BUILDS + needed) + "\n",
    }
    return {name: text.encode() for name, text in texts.items()}


def space_files(models: list[str]) -> dict[str, bytes]:
    return app_files(models) | {
        file.relative_to(PACKAGE.parent).as_posix(): file.read_bytes()
        for file in sorted(PACKAGE.rglob("*"))
        if file.suffix in SHIPPED and not file.is_relative_to(OWNERS_APP)
    }
