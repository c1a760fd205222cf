"""What users of scvi-tools expect of a model."""

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import ModelCard
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from scvi.hub import HubMetadata, HubModel
from scvi.model.base import BaseModelClass

from scvi_cplmix import CplMixVI
from tests.helpers import (
    ari_after_learning,
    assert_same_probabilities,
    refused,
    small,
    train,
    trained,
    untrained,
)


def test_every_inherited_method_works_or_says_why_not(adata, model, tmp_path, capsys):
    model.save(tmp_path, overwrite=True)
    arguments = {
        "get_setup_arg": ["layer"],
        "get_state_registry": ["X"],
        "to_device": ["cpu"],
        "view_setup_args": [tmp_path],
        "load_registry": [tmp_path],
    }
    covered_elsewhere = {
        "train",
        "save",
        "load",
        "setup_anndata",
        "setup_annbatch",
        "differential_abundance",
    }
    for name in {
        name for name in dir(BaseModelClass) if not name.startswith("_")
    } - covered_elsewhere:
        try:
            member = getattr(model, name)
            if callable(member):
                member(*arguments.get(name, []))
        except NotImplementedError as error:
            assert f"CplMixVI has no `{name}`" in str(error)  # noqa: PT017
    repr(model)
    printed = " ".join(capsys.readouterr().out.split())
    assert all(part in printed for part in ("'batch_key': None", "5 arms", "3 types"))


def test_the_hub_packs_and_opens_a_model(model, probabilities, tmp_path):
    model.save(tmp_path, overwrite=True, save_anndata=True)
    metadata = HubMetadata.from_dir(
        str(tmp_path), anndata_version="0", model_parent_module="scvi_cplmix"
    )
    card = ModelCard("---\nlicense: mit\n---\nA reference.")
    assert_same_probabilities(
        HubModel(str(tmp_path), metadata=metadata, model_card=card).model, probabilities
    )


def test_save_kwargs_reach_torch(model, tmp_path):
    model.save(tmp_path, overwrite=True, save_kwargs={"_use_new_zipfile_serialization": False})
    assert not (tmp_path / "model.pt").read_bytes().startswith(b"PK")
    assert CplMixVI.load(tmp_path).type_names == model.type_names


@pytest.mark.filterwarnings("error:Training stopped")
def test_loggers_and_callbacks_see_the_history(adata, tmp_path):
    logger, stop = CSVLogger(tmp_path), EarlyStopping("elbo_validation", min_delta=1e6, patience=1)
    model = train(untrained(adata), 500, logger=logger, callbacks=[stop], train_size=0.8)
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="train_loss")
    assert list(model.history["train_loss"].index) == [50, 100]
    np.testing.assert_allclose(
        logged["train_loss"], model.history["train_loss"].to_numpy()[:, 0], rtol=1e-5
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradients_can_be_clipped(adata, precision):
    model = train(untrained(adata), gradient_clip_val=100, precision=precision)
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1


def test_the_bound_is_lower_for_other_cells_and_below_the_likelihood(adata, model):
    each = model.get_elbo(return_mean=False, batch_size=64)
    torch.testing.assert_close(each.mean(), model.get_elbo(), rtol=0.01, atol=0)
    assert model.get_elbo() < -model.get_reconstruction_error()["reconstruction_loss"]
    assert model.get_elbo(adata) == model.get_elbo()
    noisy = adata.copy()
    noisy.X = noisy.X.toarray() + np.random.default_rng(0).poisson(3, adata.shape)
    assert model.get_elbo(noisy) < model.get_elbo() - 1


def test_predict_and_batch_size(model, probabilities):
    assert list(model.predict(batch_size=7)) == list(probabilities.idxmax(axis=1))
    pd.testing.assert_frame_equal(model.predict(soft=True), probabilities)
    np.testing.assert_allclose(
        model.get_latent_representation(batch_size=7), model.get_latent_representation(), atol=1e-5
    )


def test_normalized_expression_is_linear_and_follows_its_arguments():
    adata = small(n_cells=900, n_batches=2, batch_strength=0.5)
    model, counts, is_second = (
        trained(adata, {"batch_key": "batch"}),
        adata.to_df(),
        adata.obs["batch"] == "batch 1",
    )
    np.testing.assert_allclose(model.get_normalized_expression().sum(axis=1), 1, rtol=1e-4)
    own = model.get_normalized_expression(library_size="latent")
    np.testing.assert_allclose(own.sum(), counts.sum(), rtol=0.15, atol=10)
    moved = model.get_normalized_expression(indices=~is_second, transform_batch="batch 1").mean()
    first, second = (
        counts[rows].sum() / counts[rows].sum().sum() + 1e-5 for rows in (~is_second, is_second)
    )
    assert np.abs(np.log(moved / second)).mean() < 0.4 * np.abs(np.log(first / second)).mean()
    some = model.get_normalized_expression(
        gene_list=["gene7", "gene2"], library_size="latent", return_numpy=True
    )
    np.testing.assert_allclose(some, own[["gene7", "gene2"]])
    with refused("batches are 'batch 0', 'batch 1'"):
        model.get_normalized_expression(transform_batch="x")
    with refused("no gene 'CD4'"):
        model.get_normalized_expression(gene_list=["CD4"])


def test_sampled_counts_have_the_noise_of_the_real_ones(adata, model):
    real, drawn = adata.X.toarray(), model.posterior_predictive_sample()
    assert (drawn == 0).mean() == pytest.approx((real == 0).mean(), abs=0.02)
    assert np.median(drawn.var(0) / real.var(0)) == pytest.approx(1, abs=0.15)
    assert model.posterior_predictive_sample(
        indices=[0, 1], n_samples=3, gene_list=["gene0"]
    ).shape == (2, 1, 3)
