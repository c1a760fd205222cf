import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks import claims
from benchmarks.images import data, geometry, models, suite
from benchmarks.images.scores import disentanglement
from benchmarks.metrics import score_partition
from benchmarks.vaes import CascadeVAE, JointVAE


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def bars():
    """Noisy images of a bar in one of three rows."""
    labels, generator = torch.arange(384) % 3, torch.Generator().manual_seed(0)
    ink = (torch.arange(12) // 4 == labels[:, None])[..., None].expand(-1, -1, 12)
    return data.Images(
        (torch.rand(ink.shape, generator=generator) < 0.05 + 0.9 * ink).flatten(1).float(),
        labels,
        2,
    )


@pytest.mark.parametrize("method", ["cplmix", "one_arm"])
def test_the_default_recipe_finds_the_bars_and_decodes_them(bars, method):
    trained = suite.MODELS[method](bars, 30)
    types, states, _ = trained.infer(bars.pixels)
    assert score_partition(bars.labels, types)["accuracy"] == 1
    assert (trained.mixture.decode(types, states).round() == bars.pixels).float().mean() > 0.9


def test_the_papers_recipe_reconstructs_better_than_it_started(bars):
    errors = []
    for n_epochs in (1, 40):
        trained = models.paper_recipe(bars, n_epochs, learning_rate=1e-3)
        decoded = trained.mixture.decode(*trained.infer(bars.pixels)[:2])
        errors.append(float((decoded - bars.pixels).abs().mean()))
    assert errors[1] < errors[0] - 0.01


def test_long_training_keeps_the_copies_pixels_and_the_types_apart(bars):
    trained = models.paper_recipe(bars, 300, learning_rate=3e-3, coupling_weight=0.01)
    copies = trained.mixture.augmenter.eval().sample(bars.pixels, 2)
    # Beyond these bounds, a Bernoulli loss falls without end, and the arms chase it.
    assert 0 <= copies.min() < copies.max() <= 1
    assert score_partition(bars.labels, trained.infer(bars.pixels)[0])["accuracy"] > 0.9


def test_agreeing_arms_find_the_bars_from_a_random_start(bars):
    types = models.agreeing_recipe(bars, 40).infer(bars.pixels)[0]
    assert score_partition(bars.labels, types)["accuracy"] == 1


def test_jointvae_pays_for_the_distance_from_its_capacities(bars):
    vae = JointVAE(144, 3, 2)
    for layer in (vae.encoder[-1], vae.decoder[-1]):
        torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    coin_flips = 144 * math.log(2)
    assert vae.loss(bars.pixels, 0).item() == pytest.approx(coin_flips, rel=1e-4)
    assert vae.loss(bars.pixels, 1).item() == pytest.approx(
        coin_flips + 30 * (5 + math.log(3)), rel=1e-4
    )


def test_cascadevae_assigns_the_cheapest_labels_and_releases_dimensions_in_turn():
    vae, errors = CascadeVAE(4, 3, 3), torch.rand(6, 3)
    vae.crowding = 0.3

    def cost(labels):
        sizes = np.bincount(labels)
        return float(errors[range(6), list(labels)].sum()) + 0.3 * (sizes * (sizes - 1) / 2).sum()

    best = min(map(cost, itertools.product(range(3), repeat=6)))
    assert cost(vae.assign(errors).tolist()) == pytest.approx(best)
    assert [vae.betas(share).tolist() for share in (0, 0.2, 1)] == [
        [2, 10, 10],
        [2, 2, 10],
        [2, 2, 2],
    ]


@pytest.mark.parametrize("kind", [JointVAE, CascadeVAE])
def test_baselines_learn(bars, kind):
    vae = kind(144, 3, 2)
    before = vae.loss(bars.pixels, 1).item()
    assert vae.fit(bars.pixels, 30).loss(bars.pixels, 1).item() < 0.6 * before


def test_sprites_follow_their_factors():
    small, large, moved = data.render(
        torch.tensor([[0, 0, 0, 0, 0], [0, 5, 0, 0, 0], [0, 5, 0, 31, 0]])
    )
    assert float(large.sum() / small.sum()) == pytest.approx(4, rel=0.25)
    assert torch.equal(large.view(64, 64).roll(32, 1), moved.view(64, 64))
    edges = data.render(data.random_factors(500, torch.Generator())).view(-1, 64, 64)
    assert edges[:, [0, -1]].sum() + edges[:, :, [0, -1]].sum() == 0


def test_the_official_file_is_read_in_factor_order(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "FACTOR_SIZES", (3, 2, 2, 2, 2))
    monkeypatch.setattr(data, "N_SPRITES", 50)
    assert data.source_name("dsprites", tmp_path) == "dsprites_rendered"
    np.savez(
        tmp_path / "dsprites_ndarray.npz",
        imgs=np.arange(48, dtype=np.uint8).repeat(4).reshape(48, 2, 2),
    )
    images = data.load(data.source_name("dsprites", tmp_path), tmp_path)
    assert torch.equal(images.pixels[:, 0].long() // 16, images.labels)


def test_angle_and_width_of_an_ellipse():
    ellipses = data.render(torch.tensor([[1, 5, turn, 10, 20] for turn in (7, 10, 13)]))
    expected = np.pi / 2 - np.array([7, 10, 13]) * 2 * np.pi / 39
    np.testing.assert_allclose(geometry.angles(ellipses), expected, atol=0.03)
    np.testing.assert_allclose(geometry.widths(ellipses), 2 * 0.65 * 12 / 64, atol=0.02)


def test_disentanglement_of_the_factors_themselves_and_of_a_mix():
    def score(mixing):
        def infer(factors):
            return factors[:, 0], factors[:, 1:].float() @ mixing, torch.ones(len(factors), 4)

        return disentanglement(models.Trained(infer), lambda factors: factors, 10)

    assert score(torch.eye(4)) == 1
    assert score(torch.ones(4, 4)) == pytest.approx(0.4)


def test_proposition_1_confidence_grows_by_the_divergence_with_each_arm():
    centres, prior = torch.tensor([[0.0], [1.0]]), torch.tensor([0.2, 0.8])
    copies = torch.randn(5, 50_000, 1)
    confidences = [
        claims.posterior_of_copies(copies[:n], centres, prior).mean(0) for n in range(1, 6)
    ]
    for n_arms, (own, other) in enumerate(confidences, 1):
        assert float(own - other) == pytest.approx(n_arms / 2 - math.log(4), abs=0.05)
    assert [own for own, _ in confidences] == sorted(own for own, _ in confidences)
