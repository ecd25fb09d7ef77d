import re
import shlex
import shutil

from helpers import COLOURS, ROOT, picture

from hf_vit.weights import load

# Training comes first, as the others use its model.
PAGES = sorted((ROOT / "docs").glob("*.md"), key=lambda page: page.stem != "training")


def test_the_docs_commands_and_snippets_run(cli, tiny, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(load.DEFAULT_BASES, "vit", str(tiny["vit"]))
    shutil.copytree(tiny["vit"], "facebook/dinov2-small")
    shutil.copytree(colours, "photos")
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
