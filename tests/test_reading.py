"""Each kind of layout that real data sets ship in, with the right reading of every image."""

import io
import json
import re
import shlex
import shutil
import zipfile
from collections import Counter

import datasets
import openpyxl
import pandas as pd
import pytest
from helpers import encoded, picture, write_files
from PIL import Image

from hf_vit import HfVitError
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import DataOptions
from hf_vit.data.reader import hub
from hf_vit.data.summary import summarize

N = range(12)
PETS = ["cat", "dog"]
FLAT = [f"images/im{n:02}q.jpg" for n in N]
BY_PET = [f"{PETS[n % 2]}/im{n:02}q.jpg" for n in N]
ALTERNATING = [PETS[n % 2] for n in N]
THREE_WAY = ["train"] * 8 + ["validation"] * 2 + ["test"] * 2
MASK = encoded(Image.new("L", (8, 8)))


def lines(*parts):
    return "".join(
        f"{line}\n" for part in parts for line in ([part] if isinstance(part, str) else part)
    )


def rows(header, row, numbers=N):
    return lines(header, (f"im{n:02}q.jpg,{row(n)}" for n in numbers))


LABELS = ("labels.csv", rows("file,label", lambda n: PETS[n % 2]))


class Read:
    """Lists have one entry for each image, in the order of the numbers in their names."""

    def __init__(self, data, **options):
        self.catalog = load_catalog(data, DataOptions(**options), needs_labels=True)
        self.facts = summarize(self.catalog)
        examples = sorted(self.catalog.examples, key=self.number)
        self.labels = ["+".join(each.labels) for each in examples]
        self.splits = [each.split for each in examples]
        first = {}
        self.groups = [e.group and first.setdefault(e.group, len(first) + 1) for e in examples]
        self.warnings = "\n".join(self.facts["warnings"])

    @staticmethod
    def number(example):
        name = example.source.name
        return int((re.search(r"(\d+)q", name) or re.search(r"(\d+)\D*$", name))[1])


@pytest.fixture
def read(tmp_path):
    return lambda *files, **options: Read(write_files(tmp_path / "data", files), **options)


def choices(cli, data):
    """Refused with a question. Gives what `inspect` says with each of its answers pasted in."""
    asked = cli("inspect", data)
    assert asked.status == 1 and asked.err.count("\n") == 2
    answers = re.split(r"\s+or\s+", asked.err.partition("Choose with ")[2].strip())
    return [cli("inspect", data, "--json", *shlex.split(each)).json for each in answers]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, content in sheets.items():
        sheet = book.create_sheet(name)
        for row in content:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


GOATS = ["chèvre" if n % 2 else "bœuf" for n in N]
GOAT_TEXT = rows("file,label", GOATS.__getitem__)
GOAT_RECORDS = [{"file_name": FLAT[n], "label": GOATS[n]} for n in N]
TABLE_FORMS = {
    "cp1252": ("labels.csv", GOAT_TEXT.replace(",", ";").encode("cp1252")),
    "utf-16": ("labels.txt", GOAT_TEXT.replace(",", "\t").encode("utf-16")),
    "sep line": ("labels.csv", "sep=;\n" + GOAT_TEXT.replace(",", ";")),
    "spaces": ("list.txt", lines(f"{FLAT[n]}  {GOATS[n]}" for n in N)),
    "spaces and a header": ("list.txt", f"{len(N)}\n" + GOAT_TEXT.replace(",", " ")),
    "jsonl": ("metadata.jsonl", lines(map(json.dumps, GOAT_RECORDS))),
    "json": ("data.json", json.dumps(GOAT_RECORDS)),
    "json lines as .json": ("data.json", lines(map(json.dumps, GOAT_RECORDS))),
    "an array as .jsonl": ("metadata.jsonl", json.dumps(GOAT_RECORDS, indent=2)),
    "jsonl with CR": ("metadata.jsonl", "\r".join(map(json.dumps, GOAT_RECORDS))),
    "an empty label column too": ("labels.csv", rows("file,class,label", GOATS.__getitem__)),
    "json by name": ("data.json", json.dumps(dict(zip(FLAT, GOATS, strict=True)))),
    "json by class": ("data.json", json.dumps({"bœuf": FLAT[::2], "chèvre": FLAT[1::2]})),
    "nested json": (
        "export.json",
        json.dumps(
            [
                {
                    "data": {"image": FLAT[n]},
                    "annotations": [{"result": [{"value": {"choices": [GOATS[n]]}}]}],
                }
                for n in N
            ]
        ),
    ),
    "comments and an index": (
        "list.txt",
        lines("# all goats", (f"{70 + n} {FLAT[n]} {GOATS[n]}" for n in N)),
    ),
    "parquet": ("data.parquet", pd.DataFrame(GOAT_RECORDS).to_parquet()),
    "xlsx": (
        "My data.xlsx",
        workbook(
            Notes=[["Made in May"]],
            Goats=[["Goats"], [], ["Photo", "Class"], *zip(FLAT, GOATS, strict=True)],
        ),
    ),
}


@pytest.mark.parametrize("form", TABLE_FORMS)
def test_every_form_of_a_table_reads_alike(form, read, tmp_path):
    found = read(*FLAT, TABLE_FORMS[form])
    assert (found.labels, found.warnings, found.catalog.skipped) == (GOATS, "", [])
    assert TABLE_FORMS[form][0] in found.facts["read_as"]["labels"]
    if form != "parquet":
        assert Read(tmp_path / "data" / TABLE_FORMS[form][0]).labels == GOATS


def test_broken_jsonl_names_the_line(read):
    with pytest.raises(HfVitError, match="line 3 column"):
        read(*FLAT, ("labels.jsonl", lines(map(json.dumps, GOAT_RECORDS[:2]), '{"label": }')))


def test_a_workbooks_only_sheet_may_be_named(read):
    book = ("book.xlsx", workbook(Goats=[["file", "label"], *zip(FLAT, GOATS, strict=True)]))
    assert read(*FLAT, book, labels="book.xlsx#Goats").labels == GOATS
    with pytest.raises(HfVitError, match="no sheet called 'Sheep'"):
        read(*FLAT, book, labels="book.xlsx#Sheep")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,group", lambda n: f"p{n // 3}"),
        ("file,split,group", lambda n: f"{THREE_WAY[n]},p{n // 2}"),
        ("file,label,sex", lambda n: f",{'MF'[n // 6]}"),
    ],
)
def test_no_column_stands_in_for_missing_labels(header, row, tmp_path):
    table = ("facts.csv", rows(header, row))
    with pytest.raises(HfVitError, match="no labels that are clear"):
        Read(write_files(tmp_path / "flat", [*FLAT, table]), labels="facts.csv")
    sorted_by_pet = write_files(tmp_path / "pets", [*BY_PET, table])
    assert Read(sorted_by_pet, labels="facts.csv").labels == ALTERNATING


def test_splits_in_full_width_letters(read):
    wide = ["".join(chr(ord(letter) + 0xFEE0) for letter in split) for split in THREE_WAY]
    table = rows("file,label,split", lambda n: f"{PETS[n % 2]},{wide[n]}")
    assert read(*FLAT, ("labels.csv", table)).splits == THREE_WAY


def test_a_list_may_have_spaces_in_names_and_labels(read):
    kinds = ["Boeing 707", "Spitfire"]
    names = [f"my photo {n}q.jpg" for n in N]
    found = read(*names, ("list.txt", lines(f"{names[n]} {kinds[n % 2]}" for n in N)))
    assert found.labels == kinds * 6


def test_a_dataframe_as_data_or_as_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, FLAT))
    frame = pd.DataFrame({"path": FLAT, "label": [1.0, 2.0] * 5 + [None, 1.0]})
    expected = ["1", "2"] * 5 + ["1"]
    assert Read(frame).labels == Read("images", labels=frame).labels == expected
    assert Read(frame.assign(path=[picture(seed=n) for n in N])).labels == expected


SPLIT_FORMS = {
    "lists": [("val.txt", lines(FLAT[8:10])), ("meta/test.txt", lines(FLAT[10:]))],
    "trainval": [
        ("trainval.txt", lines(FLAT[:10])),
        ("val.txt", lines(FLAT[8:10])),
        ("test_list.txt", lines(FLAT[10:])),
    ],
    "numbers": [("more.csv", rows("file,split", lambda n: max(0, n // 2 - 3)))],
    "words in any column": [("more.csv", rows("file,stage", THREE_WAY.__getitem__))],
    "a bare partition": [("partition.txt", lines(f"{FLAT[n]} {max(0, n // 2 - 3)}" for n in N))],
    "a flag and a list": [
        ("more.csv", rows("file,is_valid", lambda n: n > 7, range(10))),
        ("test.txt", lines(FLAT[10:])),
    ],
}


@pytest.mark.parametrize("form", SPLIT_FORMS)
def test_splits_in_a_second_table(form, read):
    found = read(*FLAT, LABELS, *SPLIT_FORMS[form])
    assert (found.labels, found.splits) == (ALTERNATING, THREE_WAY)
    assert found.warnings == ""


def test_splits_that_are_unclear_are_asked_for(cli, tmp_path):
    even = write_files(
        tmp_path / "a", [*BY_PET, ("s.csv", rows("file,split", lambda n: int(n < 7)))]
    )
    assert [facts["splits"]["validation"] for facts in choices(cli, even)] == [7, 5]
    lists = {"train1": BY_PET[:8], "test1": BY_PET[8:], "train2": BY_PET[2:], "test2": BY_PET[:2]}
    folds = write_files(
        tmp_path / "b", [*BY_PET, *((f"{k}.txt", lines(v)) for k, v in lists.items())]
    )
    assert [facts["splits"]["test"] for facts in choices(cli, folds)] == [4, 2]
    assert cli("inspect", folds, "--split", "none", "--json").json["splits"]["test"] == 0


PATIENTS = [1 + n // 2 for n in N]
BY_PATIENT = [PETS[n // 2 % 2] for n in N]
DIAGNOSES = lines(
    "patient_id,age,diagnosis", (f"{p},{40 + p},{PETS[1 - p % 2]}" for p in range(1, 7))
)


@pytest.mark.parametrize(
    "path", ["patient_{p:02}/scan/{n}q.jpg", "{p}/{n}q.jpg", "all/tile_patient{p}_{n}q.jpg"]
)
def test_rows_that_name_a_patient(path, read):
    found = read(*(path.format(p=PATIENTS[n], n=n) for n in N), ("clinical.csv", DIAGNOSES))
    assert (found.labels, found.groups, found.warnings) == (BY_PATIENT, PATIENTS, "")


def test_a_patients_table_joins_the_images_table(read):
    held_out = lines(
        "patient_id,split", (f"{p},{'test' if p > 4 else 'train'}" for p in range(1, 7))
    )
    images = rows("file,Patient ID", PATIENTS.__getitem__)
    found = read(*FLAT, ("a.csv", images), ("b.csv", DIAGNOSES), ("c.csv", held_out))
    assert (found.labels, found.groups) == (BY_PATIENT, PATIENTS)
    assert (found.splits, found.catalog.skipped) == (["train"] * 8 + ["test"] * 4, [])


def test_one_row_a_label_but_not_one_row_a_rater(read):
    first, second = (lambda n: f"{PETS[n % 2]},1"), (lambda n: "sofa,{}")
    text = rows("file,label,annotator", first) + rows([], second, range(3))
    assert read(*FLAT, ("l.csv", text.replace("{}", "1"))).labels[2:4] == ["cat+sofa", "dog"]
    disputed = read(*FLAT, ("l.csv", text.replace("{}", "2")))
    assert disputed.labels == ALTERNATING[3:] and "3 images have different" in disputed.warnings


def test_label_columns_among_others(cli, read, tmp_path):
    cells = ["1.0,,", ",1.0,1.0", "-1.0,0.0,1.0", ",,"]
    text = rows("file,sex,Mass,No Finding,Edema", lambda n: f"{'MMF'[n % 3]},{cells[n % 4]}")
    found = read(*FLAT, ("t.csv", text), label_column="mass, No Finding,Edema")
    assert found.labels == ["Mass", "Edema+No Finding", "Edema", ""] * 3
    assert "3 cells" in found.warnings and "-1" in found.warnings
    offered = sorted(facts["classes"] for facts in choices(cli, tmp_path / "data"))
    assert offered == [["Edema", "Mass", "No Finding"], ["F", "M"]]
    assert (
        "no table has 'Hernia'"
        in cli("inspect", tmp_path / "data", "--label-column", "Mass,Hernia").err
    )


def test_a_coordinate_called_y_is_no_label(read):
    text = rows("Image Index,Finding Labels,Spacing[x,y]", lambda n: f"{PETS[n % 2]},0.1,0.{n % 3}")
    assert read(*FLAT, ("entries.csv", text)).labels == ALTERNATING


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("/data/upload/3/0a1b2c{n:02}-my_photo_{n}q.jpg", "my photo {n}q.jpg"),
        ("/data/local-files/?d=all/my%20photo%20{n}q.jpg", "my photo {n}q.jpg"),
        ("https://example.org/bucket/{n}q.jpg?token=1", "{n}q.jpg"),
        ("{n}q.jpg", "0a1b2c{n:02}-{n}q.jpg"),
        ("{n}q.jpg", "{n}q_jpg.rf.0a1b2c{n}.jpg"),
    ],
)
def test_names_that_an_export_changed(cell, file, read):
    text = lines("id,image,choice", (f"{n + 1},{cell.format(n=n)},{PETS[n % 2]}" for n in N))
    assert read(*(file.format(n=n) for n in N), ("export.csv", text)).labels == ALTERNATING


def test_a_saved_dataset_keeps_its_splits_and_class_order(tmp_path):
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["zebra", "ant", "Ant"])
    )

    def part(seed, labels):
        images = [picture(seed=(seed, n)) for n in range(len(labels))]
        return datasets.Dataset.from_dict({"image": images, "label": labels}, features)

    parts = {"train": part(0, [1, 0, 2]), "val": part(1, [0]), "test": part(2, [-1, -1])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    facts = Read(tmp_path).facts
    assert facts["classes"] == ["zebra", "ant", "Ant"]
    assert facts["splits"] == {"train": 3, "validation": 1, "test": 0}


@pytest.mark.parametrize(
    ("header", "cell"),
    [("target", "{n}.5"), ("price", "{n}9"), ("score", '"{n},25"'), ("label", "0.{n}1")],
)
def test_a_continuous_target_is_refused(header, cell, read):
    many = range(30)
    table = rows(f"file,{header}", lambda n: cell.format(n=n), many)
    with pytest.raises(HfVitError, match=f"'{header}'.*continuous"):
        read(*(f"im{n:02}q.jpg" for n in many), ("train.csv", table))


@pytest.mark.parametrize(
    ("cells", "classes", "images"),
    [
        ("1 01 1.0 2 2.0 10", "1 2 10", 6),
        ("no No no yes YES yes", "no yes", 6),
        ("A a AA Aa aa A", "A AA Aa a aa", 6),
        ("NA EU AS NA EU AS", "AS EU NA", 6),
        ("NA cat dog NaN cat dog", "cat dog", 4),
        ("-1 1 -1 1 -2 1", "-2 -1 1", 6),
        ("0.5 1 1.5 0.5 1 1.5", "0.5 1 1.5", 6),
        ("grade10 grade2 grade1 grade10 grade2 grade1", "grade1 grade2 grade10", 6),
    ],
)
def test_the_classes_and_their_order(cells, classes, images, read):
    table = rows("file,label", cells.split().__getitem__, range(6))
    facts = read(*FLAT[:6], ("labels.csv", table)).facts
    assert (facts["classes"], facts["images"]) == (classes.split(), images)


@pytest.mark.parametrize("other", ["label,-1", "age,1"])
def test_a_test_table_with_no_real_labels(other, read):
    header, cell = other.split(",")
    train = ("train.csv", rows("file,label", lambda n: n % 2, range(8)))
    found = read(*FLAT, train, ("test.csv", rows(f"file,{header}", lambda n: cell, range(8, 12))))
    assert (found.labels, len(found.catalog.unlabelled)) == (["0", "1"] * 4, 4)


def test_flags_with_misleading_names_are_classes(read):
    cells = ["1,0,1,0", "0,1,0,0", "0,0,0,1"]
    found = read(*FLAT, ("t.csv", rows("file,tag,slide,swing,train", lambda n: cells[n % 3])))
    assert found.labels == ["swing+tag", "slide", "train"] * 4
    assert (set(found.groups), set(found.splits)) == ({None}, {"train"})


@pytest.mark.parametrize(
    "path",
    [
        "patient_{p}/{pet}/{n}q.jpg",
        "{p}0451/{pet}/{n}q.jpg",
        "batch_{k}/{pet}/{n}q.jpg",
        "{pet}/202{k}/{n}q.jpg",
        "{pet}/{version}/{n}q.jpg",
        "{pet}_train/{n}q.jpg",
        "x/y/{pet}/images/{n}q.jpg",
        "{pet}_patient{p}_{n}.jpg",
    ],
)
def test_the_class_at_any_level(path, read):
    fields = (
        {"n": n, "p": 1 + n // 4, "k": n // 6, "version": ["raw", "augmented"][n // 6]} for n in N
    )
    files = [path.format(pet=PETS[each["n"] % 2], **each) for each in fields]
    held_out = ["cat_test/12q.jpg"] if "train" in path else []
    assert read(*files, *held_out).labels[:12] == ALTERNATING


RIVALS = {
    "two levels": [f"{['indoor', 'outdoor'][n // 6]}/{BY_PET[n]}" for n in N],
    "folders and a table": [*BY_PET, ("it's.csv", rows("file,Category", lambda n: ["indoor", "outdoor"][n // 6]))],
    "two tables": [*FLAT, LABELS, ("labels v2.csv", rows("file,label", lambda n: ["indoor", "outdoor"][n // 6]))],
    "two columns": [*FLAT, ("t.csv", rows("file,pet,place", lambda n: f"{PETS[n % 2]},{['indoor', 'outdoor'][n // 6]}"))],
    "two sheets": [*FLAT, ("t.xlsx", workbook(
        A=[["file", "label"], *zip(FLAT, ALTERNATING, strict=True)],
        B=[["file", "label"], *((FLAT[n], ["indoor", "outdoor"][n // 6]) for n in N)],
    ))],
}  # fmt: skip


@pytest.mark.parametrize("rivals", RIVALS)
@pytest.mark.parametrize("zipped", [False, True])
def test_two_plausible_sources_are_both_shown_with_flags_that_work(rivals, zipped, cli, tmp_path):
    data = write_files(tmp_path / "my data", RIVALS[rivals])
    if zipped:
        data = shutil.make_archive(data, "zip", data)
    assert sorted(facts["classes"] for facts in choices(cli, data)) == [PETS, ["indoor", "outdoor"]]


def test_folders_that_are_seldom_classes_are_only_suggested(cli, tmp_path):
    data = write_files(tmp_path, [f"patient_{n % 2}/{n}q.jpg" for n in N])
    assert [facts["classes"] for facts in choices(cli, data)] == [["patient_0", "patient_1"]]


@pytest.mark.parametrize(
    "table",
    [
        ("notes.csv", rows("file,caption", lambda n: f"photo number {n}")),
        ("notes.csv", rows("file,place", lambda n: "xy"[n // 6])),
        ("coco.json", json.dumps({"images": [{"file_name": name} for name in BY_PET]})),
        ("labels.xls", b"old"),
    ],
)
def test_a_table_of_most_images_is_never_passed_over_in_silence(table, read):
    found = read(*BY_PET, table)
    assert found.labels == ALTERNATING and table[0] in found.warnings


def test_notes_on_a_few_images_do_not_outweigh_labels_for_all(read):
    flags = rows("file,cat,dog", lambda n: ["1,0", "0,1"][n % 2])
    boxes = rows("file,label,x", lambda n: f"{PETS[n % 2]},3", range(3))
    assert read(*FLAT, ("all.csv", flags), ("annotations.csv", boxes)).labels == ALTERNATING


@pytest.mark.parametrize(
    ("mask", "content"),
    [
        ("{pet}/{stem}_mask.png", None),
        ("{pet}/masks/{stem}.png", None),
        ("{pet}/ground_truth/{n}.png", MASK),
        ("segmentation_masks/{pet}/{stem}.png", MASK),
    ],
)
def test_masks_are_skipped_at_any_depth(mask, content, read):
    masks = [(mask.format(pet=PETS[n % 2], stem=f"im{n:02}q", n=n), content) for n in N]
    found = read(*BY_PET, *masks)
    assert found.labels == ALTERNATING and len(found.catalog.skipped) == 12


def test_photos_of_masks_are_no_masks(read):
    files = [f"mask/{n}_mask.jpg" if n % 2 else f"no_mask/{n + 1}.jpg" for n in N]
    assert Counter(read(*files).labels) == {"mask": 6, "no_mask": 6}


def test_a_second_copy_of_everything_is_skipped(read):
    files = [(name, encoded(picture(seed=n))) for n, name in enumerate(BY_PET)]
    assert read(*files, *((f"pets/{name}", data) for name, data in files)).labels == ALTERNATING


GROUPED = {
    "folders in a class": "{pet}/patient_{p}/{n}q.jpg",
    "people in a class": "{pet}/case_{name}/{n}q.jpg",
    "clips": "{pet}/clip{p}_frame{n}q.jpg",
    "tracks": "{pet}/0000{k}_0000{p}_{n}q.jpg",
    "after an id": "{pet}/{n}A3F_Colon-HE-0{p}_00{n}.tif_Row_{n}q.jpg",
}


@pytest.mark.parametrize("layout", GROUPED)
def test_groups_in_paths_are_found(layout, read):
    fields = [{"n": n, "p": p, "k": p % 2, "name": "uvwxyz"[p - 1]} for n, p in enumerate(PATIENTS)]
    files = [GROUPED[layout].format(pet=BY_PATIENT[each["n"]], **each) for each in fields]
    found = read(*files)
    assert (found.labels, found.groups, found.warnings) == (BY_PATIENT, PATIENTS, "")
    assert set(read(group="none").groups) == {None}


@pytest.mark.parametrize(
    "path",
    ["{pet}/IMG_{m}.jpg", "{pet}/n0{k}_{n}.jpg", "{pet}/20{j}/{n}.jpg", "{pet}/f{n}a_x{m}_{n}.jpg"],
)
def test_what_merely_repeats_is_no_group(path, read):
    files = [path.format(pet=PETS[n % 2], n=n, m=n // 2, k=n % 2, j=n // 6) for n in N]
    assert set(read(*files).groups) == {None}


@pytest.mark.parametrize("test_images", [40, 400])
def test_test_images_do_not_change_the_groups_of_the_others(test_images, read):
    train = [f"train/c{n // 12}/{n // 12:03}_{n // 3 % 4:03}_{n % 3}.jpg" for n in range(72)]
    found = read(*train, *(f"test/c{n % 6}/{n:05}.jpg" for n in range(test_images)))
    sizes = Counter(
        g for g, split in zip(found.groups, found.splits, strict=True) if split != "test"
    )
    assert list(sizes.values()) == [3] * 24


def test_several_kinds_of_group_are_all_kept_whole(read):
    lesion, case = "aabbccddeeff", "uvvwxxyyzzst"
    text = rows(
        "file,dx,lesion_id,case_id,age_group",
        lambda n: f"{PETS[n % 2]},{lesion[n]},{case[n]},{n % 4}",
    )
    assert read(*FLAT, ("t.csv", text)).groups == [1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert read(group="lesion_id").groups == PATIENTS


@pytest.mark.parametrize("name", ["IMG (1{}).jpg", "{}.jpg", "no+number.jpg"])
def test_a_suggested_pattern_matches_the_quoted_path(name, read):
    with pytest.raises(HfVitError) as caught:
        read(*(f"{pet}/{name.format(n)}" for pet in PETS for n in (1, 2)), group="patient")
    path, flag = re.search(r"such as (.*)\.\n.* (--group .*)", str(caught.value)).groups()
    assert re.search(shlex.split(flag)[1], path)[1]


@pytest.mark.parametrize(
    "path", ["{pet}/{m}_{pet}.jpg", "{pet}/IMG_2024030{m}_{n}.jpg", "{pet}/{source}_{n}.jpg"]
)
def test_prefixes_of_no_individual_are_no_groups(path, read):
    sources = [f"n0{n % 2}" if n > 3 else f"Set{n // 2}" for n in range(40)]
    files = [
        path.format(pet=PETS[n % 2], n=n, m=n // 8 if "IMG" in path else n // 2, source=sources[n])
        for n in range(40)
    ]
    assert set(read(*files).groups) == {None}


@pytest.mark.parametrize("other", ["scanner_id", "ward_id", "phase"])
def test_coarse_columns_neither_merge_patients_nor_split_them(other, read):
    many = range(80)
    table = rows(
        f"file,label,patient,{other}", lambda n: f"{PETS[n // 2 % 2]},{n // 2},{1 + n // 20}", many
    )
    found = read(*(f"im{n:02}q.jpg" for n in many), ("t.csv", table))
    assert (found.facts["groups"], set(found.splits)) == (40, {"train"})


@pytest.mark.parametrize("header", ["lesion,sex", "kind,product_category", "diagnosis,tags"])
def test_a_columns_name_does_not_hide_its_rival(header, cli, tmp_path):
    table = rows(f"file,{header}", lambda n: f"{PETS[n % 2]},{['in', 'out'][n // 6]}")
    offered = choices(cli, write_files(tmp_path, [*FLAT, ("labels.csv", table)]))
    assert [facts["classes"] for facts in offered] == [PETS, ["in", "out"]]


@pytest.mark.parametrize(
    "name", ["{pet}_IMG_{n}.jpg", "{pet}_20240305_{n}.jpg", "{pet}.9f3a{n:02}bc7e{n}.jpg"]
)
def test_what_follows_a_label_in_a_name_is_dropped(name, read):
    assert Counter(read(*(name.format(pet=PETS[n % 2], n=n) for n in N)).labels) == {
        "cat": 6,
        "dog": 6,
    }


def test_real_groups(real_data, tmp_path):
    expected = {"signs/train": 215, "lung": 300, "skin": 0, "trashnet": 0, "flowers102": 0}
    for name, groups in expected.items():
        facts = summarize(load_catalog(real_data / name))
        assert (facts["groups"], facts["warnings"]) == (groups, []), name


@pytest.mark.parametrize("shards", [1, 200])
def test_a_stream_samples_every_class_and_fetches_once(shards, tmp_path, monkeypatch):
    paths = [tmp_path / f"{n}.png" for n in range(200)]
    for n, path in enumerate(paths):
        picture(seed=n, size=(4, 4)).save(path)
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int32"))
    sorted_rows = {"image": list(map(str, paths)), "label": [n // 20 for n in range(200)]}
    stream = datasets.Dataset.from_dict(sorted_rows, features).to_iterable_dataset(shards)
    monkeypatch.setattr(hub.datasets, "load_dataset", lambda *_, **__: {"train": stream})
    monkeypatch.setattr(hub, "FEWEST_ROWS_SEEN", 1)
    monkeypatch.setattr(hub, "ROWS_SEEN_FOR_ONE_TAKEN", 2)
    catalog = load_catalog("someone/sorted", DataOptions(stream=60))
    assert (len(catalog.examples), len(catalog.classes())) == (60, 10)
    for path in paths:
        path.unlink()
    assert all(example.source.stream().read(4) == b"\x89PNG" for example in catalog.examples)


def test_a_damaged_zip_with_the_table_is_one_line(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("list.csv", LABELS[1])
        for n in N:
            archive.writestr(FLAT[n], encoded(picture(seed=n)))
    content = (tmp_path / "data.zip").read_bytes()
    (tmp_path / "data.zip").write_bytes(content.replace(b"q.jpg,cat", b"q.jpg,cow", 1))
    done = cli("inspect", tmp_path / "data.zip")
    assert done.status == 1 and "list.csv is damaged in its zip" in done.err


def test_inspect_says_where_everything_came_from(cli, tmp_path):
    table = rows("file,dx,patient", lambda n: f"{BY_PATIENT[n]},{PATIENTS[n]}")
    write_files(tmp_path, [*FLAT, ("t.csv", table), ("val.txt", lines(FLAT[8:]))])
    facts, text = cli("inspect", tmp_path, "--json").json, cli("inspect", tmp_path).out
    assert facts["warnings"] == []
    assert facts["read_as"] == {
        "labels": "the column 'dx' of t.csv",
        "groups": "the column 'patient' of t.csv",
        "splits": "the list val.txt",
    }
    assert all(words in text for words in facts["read_as"].values())
