import shutil
import zipfile
from collections import Counter

import datasets
import pytest
from helpers import encoded, picture, write_files

from hf_vit import HfVitError
from hf_vit.data import files as file_listing
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import DataOptions
from hf_vit.data.reader import hub


def many(pattern, *parts):
    return [pattern.format(part, n) for part in parts for n in (1, 2)]


def counts(data, **options):
    catalog = load_catalog(data, DataOptions(**options))
    return Counter(f"{each.split}:{'+'.join(each.labels)}" for each in catalog.examples), catalog


def two_each(*keys):
    return {key if ":" in key else f"train:{key}": 2 for key in keys}


PETS = many("{}/{}.jpg", "cat", "dog")
CAT_DOG, SPLIT = two_each("cat", "dog"), two_each("cat", "dog", "test:cat", "test:dog")
FOUR = [f"images/{n}.jpg" for n in (1, 2, 3, 4)]
TRUNCATED = encoded(picture(size=(200, 200)), "JPEG")[:3000]


def inside(*folders):
    return [f"{folder}/{name}" for folder in folders for name in PETS]


def table(text, name="labels.csv"):
    return [*FOUR, (name, text)]


# The files, the labelled images in each split, and how many files are skipped.
LAYOUTS = {
    "class folders": (PETS, CAT_DOG, 0),
    "wrappers": (inside("a/b"), CAT_DOG, 0),
    "splits": (inside("train", "test"), SPLIT, 0),
    "capital splits": (inside("Train", "Test"), SPLIT, 0),
    "doubled splits": (inside("training_set/training_set", "test_set/test_set"), SPLIT, 0),
    "three splits": (inside("train", "valid", "TEST"), SPLIT | two_each("validation:cat", "validation:dog"), 0),
    "splits in classes": (many("{}/{}.jpg", "cat/train", "cat/test", "dog/train", "dog/test"), SPLIT, 0),
    "nested in a class": (many("{}/{}.jpg", "cat/2020/may", "dog"), CAT_DOG, 0),
    "kaggle names": (many("train/{}.{}.jpg", "cat", "dog") + many("test1/{}{}.jpg", ""), CAT_DOG, 2),
    "breed names": (many("{}_1{}.jpg", "american_bulldog", "Bengal"), two_each("american_bulldog", "Bengal"), 0),
    "split words in classes": (many("{}/{}.jpg", "test_tube", "bullet train"), two_each("test_tube", "bullet train"), 0),
    "a class called train": (many("{}/{}.jpg", "train", "bus"), two_each("train", "bus"), 0),
    "a file called test": (many("{}/test_{}.jpg", "cat", "dog"), CAT_DOG, 0),
    "a stray image": ([*PETS, "cover.jpg"], CAT_DOG, 1),
    "a stray beside the wrapper": ([*inside("pets"), "cover.jpg"], CAT_DOG, 1),
    "system files": ([*PETS, "__MACOSX/cat/._1.jpg", "cat/._1.jpg", ".ipynb_checkpoints/1.jpg"], CAT_DOG, 3),
    "brackets and accents": (inside("été [2024]"), CAT_DOG, 0),
    "broken files": ([*PETS, ("cat/cut.jpg", TRUNCATED), ("dog/0.jpg", b""), ("a.txt", "hi")], CAT_DOG, 3),
    "no extension": (many("{}/{}", "cat", "dog"), CAT_DOG, 0),
    "a class missing from test": (inside("train") + many("test/{}/{}.jpg", "Dog"), CAT_DOG | {"test:dog": 2}, 0),
    "unlabelled test": (inside("train") + many("test/{}/{}.jpg", "unknown"), CAT_DOG, 2),
    "table": (table("file,label\nimages/1.jpg,cat\nimages/2.jpg,cat\nimages/3.jpg,dog\nimages/4.jpg,dog"), CAT_DOG, 0),
    "spreadsheet table": (table("\ufeffMy pets;\r\n;\r\nID;Label\r\n1;cat\r\n\r\n2; Cat \r\n3;dog\r\n4;dog\r\n"), CAT_DOG, 0),
    "tabs": (table("breed\tfile_name\ncat\t1.JPG\ncat\t2.jpg\ndog\timages\\3.jpg\ndog\t4.jpg", "metadata.csv"), CAT_DOG, 0),
    "no header": (table("1.jpg,cat\n2.jpg,cat\n3.jpg,dog\n4.jpg,dog"), CAT_DOG, 0),
    "pandas index": (table(",image,kind\n0,1,cat\n1,2,cat\n2,3,dog\n3,4,dog"), CAT_DOG, 0),
    "split column": (table("id,label,split\n1,cat,train\n2,dog,train\n3,cat,Test\n4,dog,val"), dict.fromkeys(["train:cat", "train:dog", "test:cat", "validation:dog"], 1), 0),
    "several labels": (table("id,labels\n1,cat;dog\n2,dog;cat\n3,dog\n4,dog"), two_each("cat+dog", "dog"), 0),
    "labels with spaces": (table("id,tags\n1,cat dog\n2,cat dog\n3,dog\n4,cat"), {"train:cat+dog": 2, "train:cat": 1, "train:dog": 1}, 0),
    "names with spaces": (table("id,label\n1,hot dog\n2,hot dog\n3,dog\n4,dog"), two_each("hot dog", "dog"), 0),
    "one-hot": (table("id,cat,dog\n1,1,0\n2,1,0\n3,0,1\n4,0,1"), CAT_DOG, 0),
    "a row too many and one too few": (table("id,label\n1,cat\n2,cat\n3,dog\n9,dog"), {"train:cat": 2, "train:dog": 1}, 2),
    "row numbers beside the names": (table(",photo,label\n1,3.jpg,dog\n2,1.jpg,cat\n3,4.jpg,dog\n4,2.jpg,cat"), CAT_DOG, 0),
    "captions beside class folders": ([*PETS, ("metadata.csv", "file_name,text\ncat/1.jpg,a cat\ndog/1.jpg,a dog")], CAT_DOG, 1),
    "saved predictions": ([*PETS, ("out.csv", "file,label\n" + "".join(f"{name},cat\n" for name in PETS))], CAT_DOG, 1),
    "a list of classes": ([*PETS, "cat/3.jpg", "dog/0.jpg", ("label_names.csv", "id,name\n0,cat\n3,dog")], {"train:cat": 3, "train:dog": 3}, 1),
    "shelves and a table": (["a/1.jpg", "a/3.jpg", "b/2.jpg", "b/4.jpg", ("data.csv", "id,label\n1,cat\n2,cat\n3,dog\n4,dog")], CAT_DOG, 0),
    "a test table beside class folders": ([*PETS, ("test.csv", "file,label\ncat/1.jpg,cat\ndog/1.jpg,dog")], dict.fromkeys(SPLIT, 1), 0),
    "a test folder beside class folders": (PETS + inside("test"), SPLIT, 0),
    "splits with a prefix": (inside("pets_train", "pets_test"), SPLIT, 0),
    "train beside other folders": (inside("train") + many("{}/{}.jpg", "unlabeled", "predict", "more"), CAT_DOG, 6),
    "masks beside the images": (many("images/{}_{}.jpg", "cat", "dog") + many("masks/{}_{}.jpg", "cat", "dog"), CAT_DOG, 4),
    "copies of files": (["cat.1.jpg", "cat.1 (1).jpg", "dog (1).jpg", "dog (2).jpg"], CAT_DOG, 0),
    "slides in names": ([f"{c}_{s}_0.jpg" for c in ("cat", "dog") for s in range(3)], {"train:cat": 3, "train:dog": 3}, 0),
    "blank test labels": (table("id,labels,split\n1,cat;dog,train\n2,,train\n3,NA,train\n4,,test"), {"train:cat+dog": 1, "train:": 1}, 2),
    "neither flag": (table("id,cat,dog\n1,1,0\n2,0,0\n3,0,1\n4,0,0"), {"train:cat": 1, "train:dog": 1, "train:": 2}, 0),
    "same ids in both splits": (
        [*many("{}/{}.jpg", "train", "test"), ("train.csv", "id,label\n1,cat\n2,dog"), ("test.csv", "id\n1\n2"), ("sample_submission.csv", "id,label\n1,cat\n2,cat")],
        {"train:cat": 1, "train:dog": 1},
        3,
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["folder", "zip", "wrapped zip"])
def test_layout(layout, form, tmp_path):
    files, expected, skipped = LAYOUTS[layout]
    data = write_files(tmp_path / "in [1]" / "data", files)
    if form != "folder":
        data = shutil.make_archive(tmp_path / "data", "zip", data if form == "zip" else data.parent)
    before = sorted(tmp_path.rglob("*"))
    found, catalog = counts(data)
    assert {key.lower(): n for key, n in found.items()} == {
        k.lower(): n for k, n in expected.items()
    }
    assert len(catalog.skipped) == skipped
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("layout", ["table", "spreadsheet table", "no header"])
def test_a_table_as_data(layout, tmp_path):
    write_files(tmp_path, [*LAYOUTS[layout][0], "elsewhere/other.jpg"])
    found, catalog = counts(tmp_path / "labels.csv")
    assert (found, catalog.skipped) == (CAT_DOG, [])


def test_kaggles_download_of_zips_in_a_zip(tmp_path):
    write_files(
        tmp_path / "files", many("train/{}.{}.jpg", "cat", "dog") + many("test/{}{}.jpg", "")
    )
    for name in ("train", "test"):
        shutil.make_archive(tmp_path / "all" / name, "zip", tmp_path / "files", name)
    write_files(tmp_path / "all", [("test_labels.csv", "id,label\n1,dog\n2,dog")])
    assert counts(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all"))[0] == CAT_DOG | {
        "test:dog": 2
    }
    assert counts(tmp_path / "all/test.zip", labels=str(tmp_path / "all/test_labels.csv"))[0] == {
        "test:dog": 2
    }


def pets_dataset(**extra):
    columns = {"photo": [picture(seed=n) for n in range(4)], "animal": [0, 0, 1, 1], **extra}
    return datasets.Dataset.from_dict(columns).cast_column(
        "animal", datasets.ClassLabel(names=["cat", "dog"])
    )


def test_datasets_and_parquet(tmp_path):
    rows = pets_dataset(id=[1, 2, 3, 4])
    assert counts(rows)[0] == CAT_DOG
    assert counts(datasets.DatasetDict(train=rows, test=rows))[0] == SPLIT
    for name in ("train-0", "test-0"):
        rows.to_parquet(tmp_path / "data" / f"{name}.parquet")
    assert counts(tmp_path)[0] == SPLIT
    assert counts(tmp_path / "data" / "train-0.parquet")[0] == CAT_DOG


@pytest.mark.parametrize("stream", [None, 3])
def test_a_hub_id_goes_to_load_dataset(stream, tmp_path, monkeypatch):
    pets_dataset().to_parquet(tmp_path / "train.parquet")
    load = datasets.load_dataset
    folders = {"someone/pets": str(tmp_path)}
    monkeypatch.setattr(
        hub.datasets, "load_dataset", lambda name, **rest: load(folders[name], **rest)
    )
    assert counts("someone/pets", stream=stream)[0].total() == (stream or 4)


def test_ambiguous_columns_need_an_option():
    rows = pets_dataset(size=["s", "s", "l", "l"]).class_encode_column("size")
    with pytest.raises(HfVitError, match=r"--label-column animal .* --label-column size"):
        load_catalog(rows)
    assert counts(rows, label_column="Size")[0] == two_each("s", "l")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (many("{}/{}.jpg", "cat"), "only one class, 'cat'"),
        (many("{}_00{}.jpg", "IMG", "DSC"), "no labels"),
        (["a3f09c12.jpg", "b7e44d90.jpg", "c0ffee01.jpg"], "no labels"),
        (table("file,label\nx.jpg,cat\ny.jpg,dog"), "not found, such as 'x.jpg'"),
        ([("notes.txt", "hi")], "no usable images"),
    ],
)
def test_unusable_data_names_the_cause_and_the_layouts(files, cause, cli, tmp_path):
    done = cli("inspect", write_files(tmp_path, files))
    assert done.status == 1 and cause in done.err and "Accepted layouts" in done.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,age,kind\n1,3,cat\n2,4,dog", "--label-column"),
        ("id,photo,label\n1,2,cat\n2,3,dog\n3,1,dog", "--image-column"),
        ("id,label\n1,cat,dog\n2,dog", "more cells than the header"),
        ("id,label,split\n1,cat,train\n2,dog,tset", "'tset'"),
    ],
)
def test_an_ambiguous_table_is_not_guessed_at(text, cause, tmp_path):
    with pytest.raises(HfVitError, match=cause):
        load_catalog(write_files(tmp_path, table(text)))


def test_inspect_accounts_for_every_file(cli, tmp_path):
    same = encoded(picture())
    copies = [(name, same) for name in ("train/cat/a.png", "train/dog/b.png", "test/cat/c.png")]
    files = [*inside("train"), *copies, ("train/cat/empty.jpg", b""), ("README", "hi")]
    facts = cli("inspect", write_files(tmp_path, files), "--json").json
    assert facts["classes"] == ["cat", "dog"]
    assert (
        facts["images"] == sum(facts["splits"].values()) == len(files) - len(facts["skipped"]) == 7
    )
    assert {"file": "train/cat/empty.jpg", "reason": "is empty"} in facts["skipped"]
    names = [sorted(name for name, _ in copies)]
    assert facts["duplicates_across_splits"] == facts["duplicates_with_conflicting_labels"] == names


def test_a_link_loop_ends(tmp_path):
    (write_files(tmp_path, PETS) / "cat" / "up").symlink_to(tmp_path)
    assert counts(tmp_path)[0] == CAT_DOG


def test_archives_past_the_limits_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "deep.zip", "w") as archive:
        archive.writestr("a/" * 100 + "1.jpg", b"")
    with pytest.raises(HfVitError, match="64 levels"):
        load_catalog(tmp_path / "deep.zip")
    monkeypatch.setattr(file_listing, "EXPANSION_ALLOWANCE", 2**20)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/1.jpg", bytes(2**23))
    with pytest.raises(HfVitError, match="200 times its size"):
        load_catalog(tmp_path / "bomb.zip")


def test_the_label_column_comes_from_the_training_table(tmp_path):
    train = ("train.csv", "id,age,subject\n1,3,cat\n2,4,dog")
    write_files(tmp_path, [*FOUR, train, ("test.csv", "id,age\n3,5\n4,6")])
    assert counts(tmp_path, label_column="subject")[0] == {"train:cat": 1, "train:dog": 1}
    with pytest.raises(HfVitError, match="no table has 'kind'"):
        counts(tmp_path, label_column="kind")


@pytest.mark.parametrize("between", [" ", ",", ";"])
def test_a_small_table_parts_labels_as_the_training_table_does(between, tmp_path):
    train = ("train.csv", f'id,tags\n1,cat\n2,dog\n3,"cat{between}dog"')
    others = [("val.csv", f'id,tags\n4,"cat{between}dog"'), ("test.csv", "id,tags\n5,cat\n6,")]
    found = counts(write_files(tmp_path, [*(f"{n}.jpg" for n in range(1, 7)), train, *others]))[0]
    held_out = {name: count for name, count in found.items() if not name.startswith("train")}
    assert held_out == {"validation:cat+dog": 1, "test:cat": 1, "test:": 1}


def test_accents_in_a_zip_that_does_not_declare_utf8(tmp_path):
    write_files(tmp_path / "data", many("{}/{}.jpg", "chXXvre", "dog"))
    archive = tmp_path / shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    archive.write_bytes(archive.read_bytes().replace(b"chXXvre", "chèvre".encode()))
    assert counts(archive)[0] == two_each("chèvre", "dog")


def test_spellings_of_a_label_are_one_class(cli, tmp_path):
    labels = ["cat", "cat", "Cat.", "\uff43\uff41\uff54", "dog", "dog"]
    table = "file,label\n" + "".join(f"{n}.jpg,{label}\n" for n, label in enumerate(labels))
    write_files(tmp_path, [*(f"{n}.jpg" for n in range(6)), ("labels.csv", table)])
    assert cli("inspect", tmp_path, "--json").json["classes"] == ["cat", "dog"]


def test_lists_of_flags_are_several_labels():
    photos = [picture(seed=n) for n in range(3)]
    flags = datasets.Dataset.from_dict({"image": photos, "labels": [[1, 0, 1], [0, 0, 1], [0] * 3]})
    ids = datasets.Dataset.from_dict({"image": photos, "labels": [[0, 2], [2], []]})
    assert counts(flags)[0] == counts(ids)[0] == {"train:0+2": 1, "train:2": 1, "train:": 1}


def test_a_file_named_like_a_column_hides_no_header(tmp_path):
    rows = "image,label,patient\n1,cat,p\n2,cat,p\n3,dog,q\nimage.jpg,dog,q"
    found, catalog = counts(write_files(tmp_path, [*FOUR[:3], "image.jpg", ("labels.csv", rows)]))
    assert found == CAT_DOG and {each.group for each in catalog.examples} == {"p", "q"}


@pytest.mark.parametrize("splits", [["all"], ["train", "test"]])
def test_folders_above_absolute_paths_are_no_splits(splits, tmp_path):
    files = sorted(write_files(tmp_path / "dev/project", inside(*splits)).rglob("*.jpg"))
    (tmp_path / "list.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files))
    assert counts(tmp_path / "list.csv")[0] == (CAT_DOG if len(splits) == 1 else SPLIT)


def test_namesakes_are_told_apart_by_their_labels(tmp_path):
    rows = "file,label,patient\n1.jpg,cat,a\n2.jpg,cat,b\n1.jpg,dog,c\n2.jpg,dog,d"
    catalog = counts(write_files(tmp_path, [*PETS, ("labels.csv", rows)]))[1]
    assert {e.source.name: e.group for e in catalog.examples} == dict(
        zip(PETS, "abcd", strict=True)
    )


def test_an_option_that_would_do_nothing_is_refused(tmp_path):
    write_files(tmp_path, LAYOUTS["table"][0])
    for data, name, value in [
        (tmp_path, "stream", 2),
        (tmp_path / "labels.csv", "labels", "other.csv"),
        (pets_dataset(), "labels", "other.csv"),
    ]:
        with pytest.raises(HfVitError, match=f"--{name}"):
            counts(data, **{name: value})
