import pytest
import torch

from scvi_cplmix._discovery.neighbours import nearest_neighbours, random_walk
from scvi_cplmix._nn.augmenter import AutoencoderAugmenter, NeighbourAugmenter


def teach(augmenter, x, neighbours, n_steps):
    optimizer = torch.optim.Adam(augmenter.parameters(), 3e-3)
    for rows in torch.randint(len(x), (n_steps, 128)):
        optimizer.zero_grad()
        sum(augmenter.loss(x[rows], x[random_walk(neighbours, rows)]).values()).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [NeighbourAugmenter, AutoencoderAugmenter])
def test_every_term_has_a_gradient_and_every_weight_gets_one(kind):
    torch.manual_seed(0)
    x, augmenter = torch.randn(200, 12), kind(12)
    teach(augmenter, x, nearest_neighbours(x), 2)
    weights, reached = list(augmenter.parameters()), set()
    for name, term in augmenter.loss(x, x.roll(1, 0)).items():
        gradients = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        moved = {k for k, gradient in enumerate(gradients) if gradient.abs().max() > 1e-9}
        assert moved, name
        reached |= moved
    assert len(reached) == len(weights)


def test_copies_of_unseen_cells_keep_the_type_and_redraw_the_rest():
    torch.manual_seed(0)
    centres, types = 8 * torch.eye(3, 40), torch.arange(2500) % 3
    x, augmenter = centres[types] + torch.randn(2500, 40), NeighbourAugmenter(40)
    teach(augmenter, x[:2000], nearest_neighbours(x[:2000]), 300)
    copies = augmenter.sample(x[2000:], 1)[0]
    assert (torch.cdist(copies, centres).argmin(1) == types[2000:]).float().mean() > 0.99
    own, redrawn = (side - centres[types[2000:]] for side in (x[2000:], copies))
    assert float(redrawn.std()) == pytest.approx(1, abs=0.2)
    assert torch.cosine_similarity(own, redrawn).mean() < 0.3
