from collections import Counter, defaultdict

import pytest
from helpers import write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_vit import HfVitError
from hf_vit.data.catalog import load_catalog
from hf_vit.data.examples import DataOptions, Example
from hf_vit.data.splits import assign_folds, hold_out


def sides(examples, places, key):
    found = defaultdict(set)
    for example, place in zip(examples, places, strict=True):
        if getattr(example, key):
            found[getattr(example, key)].add(place)
    return found


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("abc"),
            st.sampled_from([None, *"uvwxyz"]),
            st.binary(min_size=1, max_size=1),
        ),
        max_size=40,
    )
)
def test_groups_and_copies_never_straddle_folds(rows):
    examples = [Example(None, (label,), "train", group, digest) for label, group, digest in rows]
    folds = assign_folds(examples, 3, 0)
    for key in ("group", "digest"):
        assert all(len(places) == 1 for places in sides(examples, folds, key).values())


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 9))
def test_folds_are_stratified_and_seeded(sizes, seed):
    examples = [Example(None, (str(n),)) for n, size in enumerate(sizes) for _ in range(size)]
    folds = assign_folds(examples, 5, seed)
    assert folds == assign_folds(examples, 5, seed)
    tally = Counter(zip((each.labels[0] for each in examples), folds, strict=True))
    for n, size in enumerate(sizes):
        spread = [tally[str(n), fold] for fold in range(5)]
        assert max(spread) - min(spread) <= 1 and sum(spread) == (size if size > 1 else 0)


def test_a_group_pattern(tmp_path):
    write_files(
        tmp_path, [f"{c}/{c}{p}-tile{n}.jpg" for c in "ab" for p in range(7) for n in range(3)]
    )
    catalog = load_catalog(tmp_path, DataOptions(group=r"(\w\d)-"))
    catalog.ensure_validation()
    assert Counter(each.group for each in catalog.split("validation")).most_common()[0][1] == 3
    assert len(catalog.split("validation")) == 6
    with pytest.raises(HfVitError, match="--group 'patient'"):
        load_catalog(tmp_path, DataOptions(group="patient"))


def test_no_lung_group_lies_on_both_sides(real_data):
    catalog = load_catalog(real_data / "lung")
    catalog.ensure_validation()
    groups = sides(catalog.examples, [each.split for each in catalog.examples], "group")
    assert Counter(map(frozenset, groups.values())).keys() == {
        frozenset(["train"]),
        frozenset(["validation"]),
    }
    assert len(groups) == 300


def test_few_uneven_groups_give_every_class_a_small_validation_part():
    sizes = {("a", "1"): 900, ("a", "2"): 50, ("a", "3"): 50, ("b", "4"): 20, ("b", "5"): 30}
    examples = [Example(None, (c,), "train", g) for (c, g), n in sizes.items() for _ in range(n)]
    held = Counter(
        e.labels[0] for e, h in zip(examples, hold_out(examples, 0.15, 0), strict=True) if h
    )
    assert held == {"a": 50, "b": 20}
