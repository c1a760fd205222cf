"""Small data and short runs that many tests share."""

import numpy as np
import pytest
import scanpy as sc
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import CplMixVI, InputError, datasets

N_STEPS = 30


def small(**options):
    return datasets.simulate(
        **{"n_cells": 300, "n_genes": 200, "n_types": 3, "type_strength": 1.5} | options
    )


def untrained(adata, setup=None, **options):
    CplMixVI.setup_anndata(adata, **setup or {})
    return CplMixVI(adata, **options)


def train(model, max_steps=N_STEPS, **options):
    model.train(max_steps=max_steps, enable_progress_bar=False, **options)
    return model


def trained(adata, setup=None, max_steps=N_STEPS, **options):
    return train(untrained(adata, setup, **options), max_steps)


def ari_after_learning(model, truth):
    """The start alone gives good labels. So this also asks that every network has learned."""
    network = model.module.network
    counts, types = network.rna.projection.arms, network.mixture.arms.type_encoder
    # The outputs of all hidden layers start at zero.
    n_latent = counts.mixing.shape[-1]
    assert counts.encoder_output.weight.flatten(1).any(1).all(), "an encoder is frozen"
    assert counts.genes.weight[:, n_latent:].flatten(1).any(1).all(), "a decoder is frozen"
    assert types.logits.weight[:, n_latent:].flatten(1).any(1).all(), "a coupled arm is frozen"
    cells, copies = model.get_augmented_latent()
    means = cells.to_df().groupby(np.asarray(truth)).transform("mean").to_numpy()
    own, redrawn = cells.X - means, copies.X - means
    # An untrained augmenter keeps 0.8 of what sets a cell apart within its type.
    assert (own * redrawn).sum() / (own * own).sum() < 0.7, "the augmenter has learned nothing"
    return ari(model, truth)


def ari(model, truth, adata=None):
    return adjusted_rand_score(truth, model.get_cell_type_assignments(adata).cat.codes)


def log_normalised(adata, target_sum=1e4, base=None):
    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata, base=base)
    return adata


def with_matrix(adata, matrix):
    return sc.AnnData(matrix, adata.obs.copy(), adata.var.copy())


def assert_same_probabilities(model, expected, adata=None):
    found = model.get_cell_type_assignments(adata, soft=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def main_type(model, rows, adata=None):
    return model.get_cell_type_assignments(adata)[np.asarray(rows)].mode()[0]


def refused(message):
    return pytest.raises(InputError, match=message)


def with_efficiencies(adata, spread):
    """As another assay would measure the cells, with each gene better or worse."""
    rng = np.random.default_rng(0)
    chances = (0.3 * rng.lognormal(0, spread, adata.n_vars)).clip(max=1)
    return with_matrix(adata, rng.binomial(adata.X.toarray().astype(int), chances))
