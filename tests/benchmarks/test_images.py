import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks import claims, training
from benchmarks.images import data, features, geometry, models, networks, suite, walks
from benchmarks.images.scores import disentanglement
from benchmarks.metrics import score_partition
from benchmarks.vaes import CascadeVAE, JointVAE
from scvi_cplmix._discovery.neighbours import nearest_neighbours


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


def accuracy(images, run):
    return score_partition(images.labels, run.infer(images.pixels)[0])["accuracy"]


def test_the_default_recipe_finds_the_bars_and_decodes_them(bars):
    run = models.default_recipe(bars, 60, batch_size=16).finished()
    types, states, _ = run.infer(bars.pixels)
    assert accuracy(bars, run) == 1
    assert (run.mixture.decode(types, states).round() == bars.pixels).float().mean() > 0.9


def test_the_papers_recipe_reconstructs_better_than_it_started(bars):
    run, errors = models.paper_recipe(bars, 60, learning_rate=1e-3), []
    for _ in run.stages:
        decoded = run.mixture.decode(*run.infer(bars.pixels)[:2])
        errors.append(float((decoded - bars.pixels).abs().mean()))
    assert errors[-1] < errors[0] - 0.01


def test_long_training_keeps_the_copies_pixels_and_the_types_apart(bars):
    run = models.paper_recipe(bars, 450, learning_rate=3e-3, coupling_weight=0.01).finished()
    copies = run.mixture.augmenter.eval().sample(bars.pixels, 2)
    # Beyond these bounds, a Bernoulli loss falls without end, and the arms chase it.
    assert 0 <= copies.min() < copies.max() <= 1
    assert accuracy(bars, run) > 0.9


@pytest.mark.parametrize("method", ["agreeing", "agreeing_convolutional"])
def test_agreeing_arms_find_the_bars_from_a_random_start(bars, method):
    assert accuracy(bars, suite.MODELS[method].start(bars, 80, batch_size=32).finished()) == 1


def test_a_run_is_scored_after_each_stage(bars):
    scores = suite.watched(suite.Method(models.agreeing_recipe, 200, 0), bars, 0.1)
    assert 0 < scores["seconds_at_2"] < scores["seconds_at_20"] == scores["seconds"]
    assert scores["accuracy_at_20"] == scores["accuracy"] > 0.6


def test_pooling_keeps_the_place_only_where_that_parts_the_types(bars):
    factors = data.random_factors(300, torch.Generator().manual_seed(0))
    factors[:, 0], factors[:, 1:3] = factors[:, 0] % 2, 0
    for pixels, labels in ((bars.pixels, bars.labels), (data.render(factors), factors[:, 0])):
        embedded = features.learned_embedding(pixels, int(labels.max()) + 1)(pixels)
        assert (labels[nearest_neighbours(embedded)] == labels[:, None]).float().mean() > 0.99


def test_a_walk_ends_before_the_types_leak():
    # Two cliques of 100, in which one neighbour in 1,000 lies across: 0.2% is lost in each step.
    neighbours = torch.randint(100, (200, 100)) + 100 * (torch.arange(200)[:, None] // 100)
    assert walks.walk_length(neighbours, 2) == walks.MAX_STEPS
    neighbours[::10, 0] = (neighbours[::10, 0] + 100) % 200
    assert 1 <= walks.walk_length(neighbours, 2) / (walks.TOLERATED_LOSS / 0.002) <= 2


@pytest.mark.parametrize("side", [12, 28, 64])
def test_the_networks_fit_any_side(side):
    assert networks.encoder(side)(torch.rand(2, side**2)).shape == (2, networks.N_HIDDEN)
    assert networks.decoder(5, side)(torch.rand(2, 5)).shape == (2, side**2)


def test_jointvae_pays_for_the_distance_from_its_capacities(bars):
    vae = JointVAE.for_images(12, 3, 2)
    for layer in (vae.encoder[-1], vae.decoder[-3]):
        torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    coin_flips = 144 * math.log(2)
    assert vae.loss(bars.pixels).item() == pytest.approx(coin_flips, rel=1e-4)
    vae.share_done += 1
    expected = coin_flips + 30 * (5 + math.log(3))
    assert vae.loss(bars.pixels).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("crowding", [0.01, 0.3])
def test_cascadevae_assigns_the_cheapest_labels(crowding):
    vae, errors = CascadeVAE.for_cells(4, 3), torch.rand(6, 3).numpy()
    vae.crowding = crowding

    def cost(labels):
        sizes = np.bincount(labels)
        return errors[range(6), list(labels)].sum() + crowding * (sizes * (sizes - 1) / 2).sum()

    assert cost(vae.assign(errors)) == pytest.approx(
        min(map(cost, itertools.product(range(3), repeat=6)))
    )


def test_cascadevae_releases_dimensions_in_turn():
    vae = CascadeVAE.for_images(12, 3, 3)
    for share, betas in {0: [2, 10, 10], 0.2: [2, 2, 10], 1: [2, 2, 2]}.items():
        vae.share_done.fill_(share)
        assert vae.betas().tolist() == betas


def test_jointvae_learns_to_draw_the_bars(bars):
    vae = JointVAE.for_images(12, 3, 2)
    list(vae.fit(bars.pixels, 150))
    categories, mean, _ = vae.infer(bars.pixels)
    assert vae.error(bars.pixels, mean, torch.eye(3)[categories]).mean() < 0.5 * 144 * math.log(2)


def test_cascadevae_learns_to_tell_the_bars_apart(bars):
    assert accuracy(bars, models.cascade_vae(bars, 150).finished()) > 0.6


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

        return disentanglement(models.Run(iter([]), infer), lambda factors: factors, 10)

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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["agreeing", "cascadevae"])
def test_recorded_steps_learn(bars, method):
    with training.on_best_device(0) as device:
        on_gpu = bars._replace(pixels=bars.pixels.to(device))
        assert accuracy(on_gpu, suite.MODELS[method].start(on_gpu, 300).finished()) > 0.6
