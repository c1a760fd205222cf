"""The neighbour graph, the gap test, merging and splitting."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from scvi_cplmix._partition import gaps, merging, splitting
from scvi_cplmix._partition.gaps import Points, bridge_density
from scvi_cplmix._partition.neighbours import nearest_neighbours, shared_neighbour_graph
from scvi_cplmix._seeding import seeded


def group(x):
    return Points(x, np.zeros(len(x)))


def blobs(sizes, separation, n_features=20):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(size=(len(labels), n_features))
    return separation * np.eye(n_features)[labels] + noise, labels


@pytest.mark.parametrize("n_cells", [120, 133, 1500])
def test_neighbours_match_scikit_learn(n_cells):
    x = np.random.default_rng(0).normal(size=(n_cells, 8)).astype(np.float32)
    expected = NearestNeighbors(n_neighbors=15, metric="cosine").fit(x).kneighbors()[1]
    assert (nearest_neighbours(torch.from_numpy(x)).numpy() == expected).mean() > 0.999


def test_held_out_scores_equal_refitting_without_the_cell():
    x, labels = blobs([12, 9], 2, n_features=6)
    a, b = x[labels == 0], x[labels == 1]

    def scatter(*sides):
        return sum((side - side.mean(0)).T @ (side - side.mean(0)) for side in sides)

    ridge = np.trace(scatter(a, b)) / 6 * (gaps.SHRINKAGE + gaps.PRIOR_CELLS / 21) * np.eye(6)
    expected = []
    for row, cell in enumerate(x):
        rest_a, rest_b = (x[(labels == k) & (np.arange(21) != row)] for k in (0, 1))
        direction = np.linalg.solve(
            scatter(rest_a, rest_b) + ridge, rest_b.mean(0) - rest_a.mean(0)
        )
        expected.append((cell - (rest_a.mean(0) + rest_b.mean(0)) / 2) @ direction)
    np.testing.assert_allclose(np.concatenate(gaps._held_out_positions(a, b)), expected, rtol=1e-4)


def test_bridge_density_matches_two_gaussians():
    x, labels = blobs([20_000] * 2, 5 / 2**0.5, n_features=2)
    variance = 1 + (5 * gaps.BANDWIDTH) ** 2
    expected = 2 * np.exp(-(2.5**2) / 2 / variance) / (1 + np.exp(-(5**2) / 2 / variance))
    assert bridge_density(group(x[labels == 0]), group(x[labels == 1])) == pytest.approx(
        expected, abs=0.02
    )


def test_a_cut_through_one_blob_is_no_gap_even_with_few_cells():
    x, _ = blobs([80], 0, n_features=50)
    assert bridge_density(group(x[x[:, 0] < 0]), group(x[x[:, 0] >= 0])) > 0.75


def test_a_difference_that_depth_explains_is_no_gap():
    x, labels = blobs([300, 300], 0)
    depth = 8 * labels + np.random.default_rng(1).normal(size=600)
    x[:, 0] += 3 * depth
    assert bridge_density(*(group(x[labels == k]) for k in (0, 1))) < 0.1
    assert bridge_density(*(Points(x, depth).take(labels == k) for k in (0, 1))) > 0.8


def test_tiles_merge_into_the_planted_types():
    x, truth = blobs([500, 300, 25], 9)
    graph = shared_neighbour_graph(nearest_neighbours(torch.from_numpy(x).float()))
    with seeded(0):
        clusters = splitting.clusters(graph, group(x), 0, 100)
    links = merging.links_between(clusters, graph)
    merges = merging.merge_order(clusters, group(x), links, links)
    assert clusters.max() > 5
    assert merging.count_above(merges, merging.MERGE_ABOVE) == 3
    assert adjusted_rand_score(truth, merging.apply_merges(clusters, merges, 3)) == 1


@pytest.mark.parametrize(("separation", "weight"), [(1, 1), (9, merging.WEIGHT_ACROSS_GAP)])
def test_confusion_counts_less_across_a_gap(separation, weight):
    x, labels = blobs([300, 300], separation)
    links, confusions = np.array([[90, 10], [10, 90]]), np.array([[70, 30], [30, 70]])
    (merge,) = merging.merge_order(labels, group(x), links, confusions)
    bridge = bridge_density(*(group(x[labels == k]) for k in (0, 1)))
    assert merge.score == pytest.approx(bridge + 2 * (0.1 + weight * 0.3))


def test_splitting_parts_hidden_types_and_leaves_a_blob_whole():
    x, truth = blobs([100, 60, 300], 8)
    with seeded(0):
        found = splitting.split_at_gaps(
            (truth == 2).astype(int), group(x), splitting.SPLIT_TYPES_BELOW
        )
    assert adjusted_rand_score(truth, found) == 1


def test_tiny_groups_join_the_nearest():
    x, truth = blobs([30, 20], 9)
    labels = np.where(np.arange(50) >= 48, 2, truth)
    np.testing.assert_array_equal(splitting.drop_small(labels, group(x)), truth)
