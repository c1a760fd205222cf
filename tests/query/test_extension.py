"""Training a reference on a query."""

import numpy as np
import pytest

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import ari, log_normalised, refused, train, trained


@pytest.mark.parametrize("through", ["load_query_data", "load"])
def test_it_adds_the_querys_types_and_keeps_the_references(study, tmp_path, through):
    reference, query = study[0], study[1][study[1].obs["cell_type"] != "type 0"].copy()
    reference.save(tmp_path / "reference")
    before = reference.get_cell_type_assignments()
    if through == "load":
        model = CplMixVI.load(tmp_path / "reference", query)
    else:
        model = CplMixVI.load_query_data(query, reference)
    train(model, None).save(tmp_path / "updated")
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


def test_the_new_types_are_found_in_later_cells_and_in_panels(study):
    reference, query = study
    model = train(CplMixVI.load_query_data(query[::2].copy(), reference), None)
    later = query[1::2].copy()
    assert ari(model, later.obs["cell_type"], later) > 0.97
    with pytest.warns(UserWarning, match="read as a panel"):
        assert ari(model, later.obs["cell_type"], later[:, :150].copy()) > 0.9


def test_no_cell_of_the_reference_moves_even_if_it_is_of_the_new_type(tmp_path):
    adata = datasets.simulate(1200, 300, 4)
    is_rare = (adata.obs["cell_type"] == "type 3").to_numpy()
    in_reference = np.where(is_rare, is_rare.cumsum() <= 2, np.arange(1200) % 2 == 0)
    cells, query = adata[in_reference].copy(), adata[~in_reference].copy()
    reference = trained(cells)
    reference.save(tmp_path)
    before = reference.get_cell_type_assignments(soft=True)
    model = CplMixVI.load_query_data(query, tmp_path)
    labels = []
    for _ in range(2):
        labels.append(list(train(model, None).get_cell_type_assignments()))
        assert model.type_names == ["0", "1", "2", "3"]
        for form in (cells, log_normalised(cells)[:, ::-1]):
            after = model.get_cell_type_assignments(form, soft=True)
            np.testing.assert_allclose(after[before.columns], before, atol=1e-4)
            assert list(model.predict(form)) == list(reference.predict())
    assert labels[0] == labels[1]


def test_it_keeps_to_its_budget_and_writes_a_checkpoint(study, tmp_path):
    reference, query = study
    n_steps = reference.history["train_loss"].index[-1]
    model = CplMixVI.load_query_data(query, reference)
    model.train(max_epochs=3, batch_size=query.n_obs // 4 + 1, checkpoint_dir=tmp_path)
    assert list(model.history["border_loss_train"].index) == [n_steps + 12]
    assert list(CplMixVI.load(tmp_path, query).predict()) == list(model.predict())
    model.train(checkpoint_dir=tmp_path)


def test_a_checkpoint_never_replaces_the_reference(study, tmp_path):
    study[0].save(tmp_path)
    with refused("holds another model"):
        CplMixVI.load(tmp_path, study[1]).train(checkpoint_dir=tmp_path)


def test_steps_sharpen_a_border_between_close_types():
    adata = datasets.simulate(2400, 400, 8, hierarchy=True, type_strength=1.5)
    is_new = (adata.obs["cell_type"] == "type 2").to_numpy()
    third = np.arange(2400) % 3
    reference = trained(adata[(third == 0) & ~is_new].copy())
    query, later = adata[third == 1].copy(), adata[third == 2].copy()
    losses = []
    for n_steps in (1, 100):
        model = train(CplMixVI.load_query_data(query, reference), n_steps)
        stated = model.get_cell_type_assignments(later, soft=True)[model.type_names[-1]]
        losses.append(np.square(stated - is_new[third == 2]).mean())
    assert losses[1] < 0.5 * losses[0]
