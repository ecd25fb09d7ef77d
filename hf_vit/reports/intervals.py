"""95% intervals that count groups, not images, as the independent draws.

Each variance comes from leaving out one group at a time (the jackknife). It gives the number of
independent images that would be as informative, and Wilson's interval is taken for that number,
with Student's t for the number of groups (Korn and Graubard, 1998).
"""

import numpy as np
from scipy import stats

Interval = tuple[float, float]


def wilson_interval(hits: int, count: int, level: float = 0.95) -> Interval:
    """For a share of independent trials."""
    low, high = stats.binomtest(hits, count).proportion_ci(level, "wilson")
    return float(low), float(high)


def _effective(share: float, count: float, groups: int) -> Interval:
    """Wilson's, for a count that need not be whole. Few groups leave the variance itself unsure."""
    count *= (stats.norm.ppf(0.975) / stats.t.ppf(0.975, max(1, groups - 1))) ** 2
    low, high = wilson_interval(round(share * max(1, round(count))), max(1, round(count)))
    return min(low, share), max(high, share)


def _influences(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """How the mean of `values` changes when each of `count` groups is left out."""
    sums, sizes = np.bincount(groups, values, count), np.bincount(groups, minlength=count)
    rest = len(values) - sizes
    return np.where(rest > 0, (values.sum() - sums) / rest.clip(1) - values.mean(), 0)


def _jackknife_variance(influences: np.ndarray) -> float:
    return float((len(influences) - 1) * influences.var())


def independent_count(hits: np.ndarray, groups: np.ndarray) -> float:
    """The number of independent images that would tell the share of `hits` as well as these."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    variance = _jackknife_variance(_influences(hits.astype(float), groups, len(sizes)))
    return float(hits.var() / variance) if variance > 0 else _fewest(sizes)


def _fewest(sizes: np.ndarray) -> float:
    """If every group were all right or all wrong, they would be worth this many images."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def share_interval(hits: np.ndarray, groups: np.ndarray) -> Interval:
    """For the share of `hits` that are true. `groups` has a number for each."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == len(hits):
        return wilson_interval(int(hits.sum()), len(hits))
    share = float(hits.mean())
    measured, fewest = independent_count(hits, groups), _fewest(sizes)
    # Mistakes in a few groups say little of how mistakes cluster, so the worst case has a say.
    with_mistakes = min(len(np.unique(groups[hits])), len(np.unique(groups[~hits])))
    trust = with_mistakes / (with_mistakes + 3)
    count = 1 / (trust / measured + (1 - trust) / fewest)
    return _effective(share, min(count, len(hits)), len(sizes))


def auc_interval(scores: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Interval:
    """For one class against the rest, from DeLong's placement values."""
    distinct, groups = np.unique(groups, return_inverse=True)
    ranks, influences = stats.rankdata(scores), np.zeros(len(distinct))
    # A placement is the share of the other side that an image is rightly ordered against.
    inside = (ranks[truth] - stats.rankdata(scores[truth])) / (~truth).sum()
    outside = 1 - (ranks[~truth] - stats.rankdata(scores[~truth])) / truth.sum()
    for placements, side in ((inside, truth), (outside, ~truth)):
        influences += _influences(placements, groups[side], len(distinct))
    auc, variance = float(inside.mean()), _jackknife_variance(influences)
    # An AUC is at least as certain as a share of the groups on its smaller side.
    fewest = min(len(np.unique(groups[side])) for side in (truth, ~truth))
    count = max(fewest, auc * (1 - auc) / variance) if variance > 0 and fewest > 1 else fewest
    return _effective(auc, count, len(distinct))
