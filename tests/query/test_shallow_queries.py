"""Cells of known types that were sequenced less deeply than any in training."""

import anndata
import numpy as np
import pytest

from scvi_cplmix import CplMixVI, datasets
from tests.helpers import train, trained


@pytest.fixture(scope="module")
def reference_and_query():
    adata = datasets.pbmc()
    shallow = np.random.default_rng(0).binomial(adata.X[1::2].toarray().astype(int), 0.06)
    return trained(adata[::2].copy()), anndata.AnnData(shallow, var=adata.var)


def test_their_denoised_counts_add_up_to_the_observed(reference_and_query):
    model, query = reference_and_query
    denoised = model.get_normalized_expression(query, library_size="latent").sum()
    observed = query.to_df()[denoised.index].sum()
    by_abundance = model.adata.to_df()[denoised.index].sum().sort_values(ascending=False).index
    for genes in (by_abundance[:20], by_abundance[20:200], by_abundance[200:]):
        assert denoised[genes].sum() / observed[genes].sum() == pytest.approx(1, abs=0.12)


def test_they_are_no_new_type(reference_and_query):
    model, query = reference_and_query
    model.annotate(query)
    assert query.obs["cplmix_unknown"].mean() < 0.1
    assert train(CplMixVI.load_query_data(query, model)).type_names == model.type_names
