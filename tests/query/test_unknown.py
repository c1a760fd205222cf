"""Cells of types that the reference lacks, and known cells that only look new."""

from copy import deepcopy

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import datasets
from scvi_cplmix._query import unknown
from tests.helpers import trained, with_efficiencies, with_matrix


def truth_of(adata):
    return adata.obs["cell_type"].cat.codes.to_numpy()


def unknown_share(model, query):
    model.annotate(query := query.copy())
    return query.obs["cplmix_unknown"].mean()


@pytest.mark.parametrize("n_sampled", [10_000, 400])
def test_new_types_are_unknown_and_sorted_into_candidates(study, monkeypatch, n_sampled):
    monkeypatch.setattr(unknown, "MAX_CELLS", n_sampled)
    model, query = study[0], study[1].copy()
    model.annotate(query)
    truth, obs = truth_of(query), query.obs
    assert obs["cplmix_unknown"].dtype == bool
    assert obs["cplmix_unknown"][truth >= 4].mean() > 0.95
    assert obs["cplmix_unknown"][truth < 4].mean() < 0.03
    assert adjusted_rand_score(truth.clip(3), obs["cplmix_candidate"].cat.codes) > 0.95


@pytest.mark.parametrize("known_share", [0, 0.1])
def test_a_query_that_is_mostly_a_new_type_stays_unknown(study, known_share):
    model, query = study
    is_new = query.obs["cell_type"] == "type 5"
    is_known = (truth_of(query) < 4) & (np.random.default_rng(0).random(query.n_obs) < known_share)
    model.annotate(mostly_new := query[is_new | is_known].copy())
    assert mostly_new.obs["cplmix_unknown"][is_new].mean() > 0.9


def test_new_types_do_not_hide_each_other(study):
    strangers = datasets.simulate(900, 400, 6, seed=1)
    assert unknown_share(study[0], strangers) > 0.95


def test_a_dropped_type_hides_no_new_one(study):
    model, query = deepcopy(study[0]), study[1].copy()
    is_new = truth_of(query) >= 4
    model.drop_types(model.get_cell_type_assignments(query)[is_new].mode()[0])
    model.annotate(query)
    assert query.obs["cplmix_unknown"][is_new].mean() > 0.95
    assert query.obs["cplmix_unknown"][~is_new].mean() < 0.03


def test_another_technology_is_no_new_type_and_hides_none(study):
    model, query = study[0], with_efficiencies(study[1], spread=1.0)
    model.annotate(query)
    is_new = truth_of(query) >= 4
    assert query.obs["cplmix_unknown"][~is_new].mean() < 0.05
    assert query.obs["cplmix_unknown"][is_new].mean() > 0.9


def test_a_type_may_be_new_in_genes_that_the_model_does_not_read(adata):
    is_read = np.arange(200) < 150
    query = datasets.simulate(900, 200, 3, type_strength=1.5)
    counts = query.X.toarray()
    is_new = (truth_of(query) == 0) & (np.arange(900) % 2 == 0)
    counts[np.ix_(is_new, np.arange(180, 200))] *= 8
    model = trained(query[~is_new][::2].copy(), {"mask_var": is_read})
    model.annotate(query := with_matrix(query, counts))
    assert query.obs["cplmix_unknown"][is_new].mean() > 0.9
    assert query.obs["cplmix_unknown"][~is_new].mean() < 0.03


def test_a_response_to_a_state_covariate_is_no_new_type():
    adata = datasets.simulate(1600, 300, 4, proportions=[0.4, 0.3, 0.25, 0.05])
    is_treated = np.random.default_rng(0).random(1600) < 0.5
    adata.obs["condition"] = np.where(is_treated, "treated", "control")
    counts = adata.X.toarray()
    counts[np.ix_(is_treated & (truth_of(adata) == 3), np.arange(25))] *= 10
    adata = with_matrix(adata, counts)
    model = trained(adata[::2].copy(), {"state_covariate_keys": "condition"})
    assert len(model.type_names) == 4
    for rows in (slice(None), is_treated[1::2], ~is_treated[1::2]):
        assert unknown_share(model, adata[1::2][rows]) < 0.01


def test_nor_is_a_response_to_a_condition_that_the_reference_lacks():
    adata = datasets.simulate(1500, 300, 4)
    is_treated = np.arange(1500) % 3 == 0
    adata.obs["condition"] = np.where(is_treated, "treated", "control")
    counts = adata.X.toarray()
    counts[np.ix_(is_treated & (truth_of(adata) == 0), np.arange(25))] *= 5
    adata = with_matrix(adata, counts)
    model = trained(adata[1::3].copy(), {"state_covariate_keys": "condition"})
    model.annotate(query := adata[np.arange(1500) % 3 != 1].copy())
    assert query.obs["cplmix_candidate"].isna().all()
    query.obs["condition"] = "control"
    assert unknown_share(model, query) > 0.1


def test_the_order_of_cells_and_genes_changes_no_result(study):
    model, query = study[0], study[1].copy()
    rng = np.random.default_rng(0)
    shuffled = query[rng.permutation(query.n_obs), rng.permutation(query.n_vars)].copy()
    for cells in (query, shuffled):
        model.annotate(cells)
    again = shuffled.obs.loc[query.obs_names]
    assert again["cplmix_candidate"].equals(query.obs["cplmix_candidate"])
    np.testing.assert_allclose(
        again["cplmix_doublet_score"], query.obs["cplmix_doublet_score"], atol=0.02
    )


def test_held_out_cells_are_as_novel_as_training_cells():
    adata = datasets.pbmc()
    seen, unseen = adata[::2].copy(), adata[1::2].copy()
    model = trained(seen, max_steps=1)
    for cells in (seen, unseen, unseen[:1].copy()):
        model.annotate(cells)
    ratio = unseen.obs["cplmix_novelty"].median() / seen.obs["cplmix_novelty"].median()
    assert ratio == pytest.approx(1, abs=0.12)
    assert unseen.obs["cplmix_unknown"].mean() < 0.1
    assert seen.obs["cplmix_candidate"].isna().all()


def test_a_noisier_technology_lifts_the_bar_for_lone_cells():
    novelty = np.array([*np.linspace(1.5, 2.7, 99), 6])
    assert list(np.flatnonzero(unknown.is_unknown(np.full(100, -1), novelty))) == [99]
    assert unknown.is_unknown(np.array([-1]), np.array([2.7])).all()
