"""The neighbour graph, the gap test, the merge rule and the consensus."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from scvi_cplmix import TypeRule
from scvi_cplmix._discovery import consensus, evidence, exact, gaps, partition
from scvi_cplmix._discovery.discriminant import linear_discriminant
from scvi_cplmix._discovery.evidence import Evidence
from scvi_cplmix._discovery.labels import best_overlaps, drop_small, one_hot
from scvi_cplmix._discovery.leaves import find_leaves
from scvi_cplmix._discovery.merging import joining_scores
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._seeding import seeded

RULE = TypeRule()


def blobs(sizes, separation, n_features=20):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(size=(len(labels), n_features))
    return (separation * np.eye(n_features)[labels] + noise).astype(np.float32), labels


def bridge(x, labels):
    return gaps.bridge_densities(x, labels.astype(int), np.ones((2, 2), bool))[0, 1]


@pytest.mark.parametrize("n_cells", [120, 133, 1500])
def test_neighbours_match_scikit_learn(n_cells):
    x = np.random.default_rng(0).normal(size=(n_cells, 8)).astype(np.float32)
    expected = NearestNeighbors(n_neighbors=15, metric="cosine").fit(x).kneighbors()[1]
    assert (nearest_neighbours(torch.from_numpy(x), 15).numpy() == expected).mean() > 0.999


def test_the_discriminant_matches_scikit_learn():
    x, labels = blobs([300, 200, 100], 2, n_features=4)
    weight, bias = linear_discriminant(torch.from_numpy(x), torch.from_numpy(labels), 3, 0)
    expected = LinearDiscriminantAnalysis().fit(x, labels).predict_proba(x)
    np.testing.assert_allclose(
        (torch.from_numpy(x) @ weight + bias).softmax(1), expected, atol=0.02
    )


def test_bridge_density_matches_two_gaussians():
    variance = 1 + (5 * gaps.BANDWIDTH) ** 2
    expected = 2 * np.exp(-(2.5**2) / 2 / variance) / (1 + np.exp(-(5**2) / 2 / variance))
    assert bridge(*blobs([20_000] * 2, 5 / 2**0.5, n_features=2)) == pytest.approx(
        expected, abs=0.02
    )


def test_a_cut_through_one_blob_is_no_gap_even_with_few_cells():
    x, _ = blobs([80], 0, n_features=50)
    assert bridge(x, x[:, 0] < 0) > 0.75


def test_the_effect_size_is_the_hellinger_distance_at_any_depth():
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    profiles = rng.dirichlet(np.full(100, 20), 2)[[0, 1, 1]]
    exact = np.square(np.sqrt(profiles[0]) - np.sqrt(profiles[1])).sum()
    for depth in (30, 3000):
        shares = sparse.csr_array(rng.multinomial(depth, profiles[labels]) / depth)
        found = evidence.hellinger(shares, labels)
        np.testing.assert_allclose([found[0, 1], found[1, 2]], [exact, 0], atol=0.005)


def test_the_score_of_a_pair_follows_its_formula():
    labels, links = np.repeat([0, 1], [40, 60]), np.array([[380.0, 20], [20, 580]])
    pair = Evidence(labels, links, np.full((2, 2), 0.7), np.full((2, 2), 0.05), labels < 0)
    expected = (
        0.7
        + RULE.links * np.log(20 / (400 * 600) ** 0.5 / 0.1 + 0.002)
        + RULE.effect * np.log(0.05)
    )
    expected += RULE.sample * np.log(100) + RULE.intercept
    assert joining_scores(pair, RULE)[0, 1] == pytest.approx(expected)


def test_each_arm_goes_without_its_own_fifth():
    unseen = evidence.left_out(100, 10)
    assert (unseen.sum(1) == 20).all()
    assert (unseen[:5].sum(0) == 1).all()
    assert len(np.unique(unseen, axis=0)) == 10
    assert not evidence.left_out(100, 1).any()


def test_the_arms_clusters_merge_into_the_planted_types():
    x, truth = blobs([500, 300, 25], 9)
    features = torch.from_numpy(x)
    with seeded(0):
        arms = evidence.gather(
            [features] * 5, evidence.left_out(825, 5), nearest_neighbours(features, 36), RULE, None
        )
    found = partition.decide(arms, features, RULE, None, 200)
    assert min(arm.labels.max() for arm in arms) > 5
    assert adjusted_rand_score(arms[0].labels, arms[1].labels) < 0.7
    assert adjusted_rand_score(truth, found.types) == 1
    assert found.stability[:, 0].min() > 0.95


def test_the_majority_of_arms_decides_a_cell():
    truth = np.arange(60) // 20
    arms = [
        Evidence(
            np.where(np.arange(60) % 5 == k, (truth + (np.arange(60) % 2)) % 3, truth), *[None] * 4
        )
        for k in range(5)
    ]
    assert adjusted_rand_score(truth, consensus.shared_clusters(arms)) == 1


def test_cuts_match_scipy():
    x = np.random.default_rng(0).normal(size=(12, 3))
    distances = np.linalg.norm(x[:, None] - x, axis=2)
    for n in (1, 4, 9):
        expected = hierarchy.fcluster(hierarchy.linkage(x, "average"), n, "maxclust")
        assert adjusted_rand_score(expected, consensus.cut(distances, n)) == 1


def test_overlaps_by_hand():
    np.testing.assert_allclose(
        best_overlaps(np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])), [2 / 3, 1 / 2]
    )


def test_tiny_groups_join_the_nearest():
    x, truth = blobs([30, 20], 9)
    np.testing.assert_array_equal(drop_small(np.where(np.arange(50) >= 48, 2, truth), x), truth)


@pytest.mark.parametrize(
    ("score", "expected"), [(-1.1, [0, 1, 2, 2]), (-2.0, [0, 0, 1, 2])], ids=["near tie", "clear"]
)
def test_a_small_group_yields_to_two_large_types_only_in_a_near_tie(score, expected):
    labels = np.repeat(np.arange(4), [500, 500, 500, 60])
    points = np.eye(3, dtype=np.float32)[labels.clip(max=2)]
    scores = np.full((4, 4), -3.0)
    scores[:2, :2], scores[2:, 2:] = -1, score
    np.fill_diagonal(scores, np.inf)
    types = exact.cut(consensus.Tree(labels, scores), points, 3, False)
    assert adjusted_rand_score(np.array(expected)[labels], types) == 1


def test_a_fine_group_that_one_condition_fills_is_no_leaf():
    fine = np.arange(600) // 200
    points = np.eye(3)[fine] + np.random.default_rng(0).normal(0, 0.1, (600, 3))
    is_treated = np.arange(600) % 2 | (np.arange(600) > 420)
    types = np.zeros(600, int)
    assert find_leaves(types, fine, points, one_hot(np.arange(600) % 2).T.tocsr()).max() == 2
    leaves = find_leaves(types, fine, points, one_hot(is_treated).T.tocsr())
    assert (leaves.max(), *leaves[[0, 200]]) == (1, 0, 1)
