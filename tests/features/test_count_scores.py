import numpy as np
import torch

from scvi_cplmix._features.count_scores import CountScores


def test_a_cell_gains_nothing_from_its_own_part_in_a_profile():
    rng = np.random.default_rng(0)
    counts, clusters = (
        torch.from_numpy(rng.poisson(0.5, (400, 500))).float(),
        torch.arange(400) % 10,
    )
    scores = CountScores(500)
    without_itself = scores.fit(counts, clusters)

    def share_recognised(features):
        centres = torch.stack([scores(counts)[clusters == k].mean(0) for k in range(10)])
        return (torch.cdist(features, centres).argmin(1) == clusters).float().mean()

    assert share_recognised(scores(counts)) > 0.5
    assert share_recognised(without_itself) < 0.2
