import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from hf_vit.heads import selection
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.continuing import continue_probe
from hf_vit.heads.linear_probe import DiscriminantProbe, LogisticProbe
from hf_vit.heads.selection import select_probe
from hf_vit.heads.statistics import Statistics
from hf_vit.heads.task import SINGLE_LABEL, Targets


def targets_of(labels, classes=None):
    return Targets(SINGLE_LABEL, labels, torch.ones(len(labels)), classes or int(labels.max()) + 1)


def clouds(labels, width, apart=1.0, seed=1):
    centres = torch.randn(100, width, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return apart * centres[labels] + noise


def test_the_head_is_logistic_regression():
    labels = torch.arange(200) % 4
    probe = LogisticProbe(inputs := clouds(labels, 12), targets_of(labels))
    ours = probe.head(probe.fit(torch.ones(1, 200), 1e-3, None, 200)[0])(inputs).softmax(1)
    turned = probe.inputs[:, :-1].numpy()
    theirs = LogisticRegression(C=1 / (1e-3 * 200), tol=1e-8).fit(turned, labels)
    assert ours.numpy() == pytest.approx(theirs.predict_proba(turned), abs=0.01)


def test_the_other_head_is_lda():
    labels = torch.arange(400) % 20
    inputs = clouds(labels, 12, 0.5) @ torch.randn(
        12, 12, generator=torch.Generator().manual_seed(2)
    )
    probe = DiscriminantProbe(inputs, targets_of(labels))
    ours = probe.head(probe.fit(torch.ones(1, 400), 1e-6, None, 0)[0])(inputs).argmax(1).numpy()
    assert (ours == LinearDiscriminantAnalysis().fit(inputs, labels).predict(inputs)).mean() > 0.99


def test_many_classes_are_fitted_as_well_by_the_shortcuts(monkeypatch):
    labels, folds = torch.arange(480) % 60, torch.arange(480) // 60 % 4
    chance = torch.Generator().manual_seed(0)
    features = torch.randn(480, 48, generator=chance)
    features[:, 24:] += torch.randn(60, 24, generator=chance)[labels]
    candidates, targets = features.split(24, dim=1), targets_of(labels)
    accuracy = {}
    for name, value in [
        ("LEAST_GAIN", 0.99),
        ("CLASSES_COMPARED", 15),
        ("MOST_LOGISTIC_LOGITS_OF_SMALL_CLASSES", 1),
    ]:
        monkeypatch.setattr(selection, name, value)
        found = select_probe(candidates, targets, folds, "cpu")
        assert found.read_out == 1 and found.logits.shape == (480, 60)
        accuracy[name] = targets.take(found.held_out).accuracy(found.logits)
    assert isinstance(found.probe, DiscriminantProbe)
    assert min(accuracy.values()) > accuracy["LEAST_GAIN"] - 0.02 > 0.7


@pytest.mark.parametrize(
    ("sizes", "is_lda"),
    [
        ([5] * 100, False),
        ([4] * 1000, True),
        ([4] * 999 + [2000], False),
        ([4] * 4999 + [2000], True),
        ([50] * 1000, False),
    ],
)
def test_lda_is_for_many_small_classes(sizes, is_lda):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    assert selection._suits_lda(targets_of(labels)) == is_lda


def test_calibration_undoes_overconfidence():
    chance = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 3, generator=chance)
    labels = torch.multinomial(logits.softmax(1), 1, generator=chance)[:, 0]
    assert fit_temperature(4 * logits, targets_of(labels)).factor == pytest.approx(0.25, rel=0.07)


@pytest.mark.parametrize("has_statistics", [True, False])
def test_a_new_class_costs_the_old_ones_little(has_statistics):
    old, new = torch.arange(500) % 5, torch.tensor([*range(5)] * 4 + [5] * 100)
    first, second = clouds(old, 64, 0.4), clouds(new, 64, 0.4, seed=2)
    earlier = select_probe([first], targets_of(old), torch.arange(500) // 5 % 5, "cpu").fit()
    statistics = Statistics.measure(first, targets_of(old)) if has_statistics else None
    folds = torch.arange(120) % 5
    head = continue_probe(earlier, statistics, second, targets_of(new), folds, "cpu").fit()
    unseen = torch.arange(6000) % 6
    before, after = (
        each(clouds(unseen, 64, 0.4, 3)).argmax(1) == unseen for each in (earlier, head)
    )
    assert after[unseen < 5].float().mean() > before[unseen < 5].float().mean() - (
        0.03 if has_statistics else 0.05
    )
    assert after[unseen == 5].float().mean() > 0.6


def test_statistics_hold_no_images_own_features():
    labels = torch.tensor([0] * 9 + [1] * 2 + [2])
    statistics = Statistics.measure(features := clouds(labels, 32), targets_of(labels))
    assert statistics.counts.tolist() == [9, 0, 0] and len(statistics.axes) == 2
    assert torch.cdist(statistics.means, features).min() > 1
