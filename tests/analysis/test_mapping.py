"""New cells: their probabilities, their novelty, and types that the reference lacks."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import CplMixVI, datasets
from scvi_cplmix._query.unknown import is_unknown
from tests.helpers import ari, train, trained


@pytest.fixture(scope="module")
def study():
    """A reference with four types, and a new batch that has two more."""
    adata = datasets.simulate(2400, 400, 6, n_batches=3)
    truth, is_query = adata.obs["cell_type"].cat.codes, adata.obs["batch"] == "batch 2"
    return trained(adata[~is_query & (truth < 4)].copy(), {"batch_key": "batch"}), adata[
        is_query
    ].copy()


def test_new_types_are_unknown_and_sorted_into_candidates(study):
    model, query = study[0], study[1].copy()
    model.annotate(query)
    truth, obs = query.obs["cell_type"].cat.codes, query.obs
    assert obs["cplmix_unknown"].dtype == bool
    assert obs["cplmix_unknown"][truth >= 4].mean() > 0.95
    assert obs["cplmix_unknown"][truth < 4].mean() < 0.03
    assert adjusted_rand_score(truth.clip(3), obs["cplmix_candidate"].cat.codes) > 0.95


@pytest.mark.parametrize("known_share", [0, 0.1])
def test_a_query_that_is_mostly_a_new_type_stays_unknown(study, known_share):
    model, query = study
    is_new = query.obs["cell_type"] == "type 5"
    is_known = (query.obs["cell_type"].cat.codes < 4) & (
        np.random.default_rng(0).random(query.n_obs) < known_share
    )
    model.annotate(mostly_new := query[is_new | is_known].copy())
    assert mostly_new.obs["cplmix_unknown"][is_new].mean() > 0.9


def test_held_out_cells_are_as_novel_as_training_cells():
    adata = datasets.pbmc()
    seen, unseen = adata[::2].copy(), adata[1::2].copy()
    model = trained(seen, max_steps=1)
    for cells in (seen, unseen, unseen[:1].copy()):
        model.annotate(cells)
    assert unseen.obs["cplmix_novelty"].median() / seen.obs[
        "cplmix_novelty"
    ].median() == pytest.approx(1, abs=0.12)
    assert unseen.obs["cplmix_unknown"].mean() < 0.1


@pytest.mark.parametrize("through", ["load_query_data", "load"])
def test_training_on_a_query_adds_its_types_and_keeps_the_references(study, tmp_path, through):
    reference, query = study[0], study[1][study[1].obs["cell_type"] != "type 0"].copy()
    reference.save(tmp_path / "reference")
    before = reference.get_cell_type_assignments()
    model = (
        CplMixVI.load(tmp_path / "reference", query)
        if through == "load"
        else CplMixVI.load_query_data(query, reference)
    )
    train(model).save(tmp_path / "updated")
    for updated in (model, CplMixVI.load(tmp_path / "updated", query)):
        assert updated.type_names == [*reference.type_names, "4", "5"]
        assert updated.type_colors.items() >= reference.type_colors.items()
        assert list(updated.get_cell_type_assignments(reference.adata)) == list(before)
        assert ari(updated, query.obs["cell_type"]) > 0.97
        updated.annotate()
        assert query.obs["cplmix_unknown"].mean() < 0.03
        np.testing.assert_allclose(
            updated.get_latent_representation(query[:3].copy()),
            query.obsm["X_cplmix"][:3],
            atol=1e-4,
        )
    assert len(reference.type_names) == 4


def test_with_labels_the_probability_is_the_chance_of_being_right():
    adata = datasets.simulate(3000, 200, 4, type_strength=0.4, depth=(200, 400))
    model, query = (
        trained(adata[:1500].copy(), {"labels_key": "cell_type"}, None),
        adata[1500:].copy(),
    )
    model.annotate(query)
    is_right, stated = (
        query.obs["cplmix"].astype(str) == query.obs["cell_type"],
        query.obs["cplmix_probability"],
    )
    assert 0.5 < is_right.mean() < 0.9
    for half in (stated < stated.median(), stated >= stated.median()):
        assert stated[half].mean() == pytest.approx(is_right[half].mean(), abs=0.07)


def test_a_noisier_technology_lifts_the_bar_for_lone_cells():
    novelty = np.array([*np.linspace(1.5, 2.5, 99), 5])
    assert list(np.flatnonzero(is_unknown(np.full(100, -1), novelty))) == [99]
    assert is_unknown(np.array([-1]), np.array([2.5])).all()
