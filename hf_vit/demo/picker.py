"""Choosing files. Gradio's own components refuse some that `load_image` reads, and drop others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from hf_vit.data.files import File
from hf_vit.data.images import load_image, thumbnail
from hf_vit.demo.service import MAX_UPLOAD_MB, NO_IMAGE, PRIVATE, upload
from hf_vit.errors import HfVitError
from hf_vit.inference.explain.overlays import data_uri

# A picker's value, as the browser sends it. An entry has a `name` and a `path`, or an `example`.
Picked = list[dict[str, Any]]
EXAMPLE_SIDE = 128

ONE_IMAGE = """
<input type="file" hidden>
<div class="actions">
  <button data-action="browse">Choose an image</button>
  <button data-action="camera">Camera</button>
  <button data-action="clear">Clear</button>
</div>
<div class="examples">{{#each examples}}
  <button data-action="example" data-place="{{@index}}"><img src="{{this}}" alt="Example"></button>
{{/each}}</div>
"""
SEVERAL_FILES = """
<div class="zone">
  <input type="file" multiple hidden>
  <div class="actions">
    <button data-action="browse">Add images or zips</button>
    <button data-action="clear">Clear</button>
  </div>
  <p class="note">Or drop them here.</p>
  <ol>{{#each value}}<li class="file">{{name}}
    <button data-action="remove" data-place="{{@index}}" aria-label="Remove">×</button>
  </li>{{/each}}</ol>
</div>
"""


def script(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)


def _picker(template: str, elem_id: str, **props: Any) -> gr.HTML:
    return gr.HTML(
        [],
        html_template=template,
        js_on_load=script("camera.js", "picker.js"),
        apply_default_css=False,
        elem_id=elem_id,
        elem_classes="picker",
        **props,
    )


def image_picker(examples: Sequence[Path]) -> gr.HTML:
    shown = [data_uri(thumbnail(load_image(each), EXAMPLE_SIDE)) for each in examples]
    return _picker(ONE_IMAGE, "image", several=False, examples=shown)


def files_picker() -> gr.HTML:
    return _picker(SEVERAL_FILES, "files", several=True)


def picked_file(entry: dict[str, Any]) -> File:
    if not entry.get("path"):
        raise HfVitError(
            f"{entry.get('name')} could not be uploaded. A file may have {MAX_UPLOAD_MB} MB, "
            f"or {PRIVATE.upload_mb // 1000} GB on the demo's own machine."
        )
    return upload(entry["path"])


def picked_image(picked: Picked, examples: Sequence[Path]) -> File:
    if not picked:
        raise HfVitError(NO_IMAGE)
    if (place := picked[0].get("example", -1)) in range(len(examples)):
        return File(f"example {place + 1}", str(examples[place]))
    return picked_file(picked[0])
