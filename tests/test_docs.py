import re
import shlex
import shutil

from helpers import COLOURS, ROOT, picture, python

from hf_vit.weights import load

# Training comes first, as the others use its model.
PAGES = sorted((ROOT / "docs").glob("*.md"), key=lambda page: page.stem != "training")


def test_the_docs_commands_and_snippets_run(cli, tiny, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(load.DEFAULT_BASES, "vit", str(tiny["vit"]))
    shutil.copytree(tiny["vit"], "facebook/dinov2-small")
    shutil.copytree(colours, "photos")
    shutil.copytree(colours / "test/red", "new-photos")
    picture(COLOURS["red"]).save("photo.jpg")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    blocks = re.findall(r"```(bash|python|yaml)\n(.*?)```", text, re.S)
    assert len(blocks) > 10
    for language, code in blocks:
        if language == "yaml":
            (tmp_path / "recipe.yaml").write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                done = cli(*shlex.split(line)[1:])
                assert done.status == 0, (line, done.err)


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


USE_THE_NEW_ARCHITECTURE = """
import sys
from hf_vit import HFKeyNormModel
from hf_vit.cli import main

for line in sys.argv[1:]:
    assert main(line.split()) == 0, line
assert HFKeyNormModel.from_pretrained("m").blocks[0].attn.key_norm.weight.std() > 0
"""


def test_an_architecture_is_added_as_the_contributing_page_shows(colours, tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S))
    models = shutil.copytree(ROOT / "hf_vit", tmp_path / "hf_vit") / "models"
    (models / "keynorm.py").write_text(blocks["python"])
    added, registry = re.sub(r"(?m)^.", "", blocks["diff"]), models / "__init__.py"
    registry.write_text(registry.read_text().replace(added.splitlines()[1], added))
    shutil.copytree(colours, tmp_path / "photos")
    commands = [
        "train photos --model keynorm --recipe scratch --preset Ti --depth 2 --epochs 4 --out m",
        "explain m photos/test/red/0.png --out why.png",
        "export m --out exported",
    ]
    python("-c", USE_THE_NEW_ARCHITECTURE, *commands, cwd=tmp_path)
    assert all((tmp_path / each).exists() for each in ("m/keynorm.py", "exported/model.onnx"))
