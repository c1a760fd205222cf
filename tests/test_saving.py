import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pytest
import torch

from scvi_cplmix import CplMixVI, InputError
from tests.helpers import assert_same_probabilities, train, trained, untrained

SAVED = sorted((Path(__file__).parent / "saved").iterdir())


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: folder.name)
def test_released_formats_open_whole(folder):
    model = CplMixVI.load(folder, accelerator="cpu")
    adata = model.adata
    model.annotate(key_added="now")
    assert list(adata.obs["now"]) == list(adata.obs["cplmix"])
    assert "L2/3 IT" in model.type_names
    for score in ("probability", "agreement", "novelty"):
        np.testing.assert_allclose(
            adata.obs[f"now_{score}"], adata.obs[f"cplmix_{score}"], atol=1e-3
        )
    np.testing.assert_allclose(adata.obsm["X_now_state"], adata.obsm["X_cplmix_state"], atol=1e-2)
    before = list(model.history["train_loss"].index)
    assert list(train(model, 5).history["train_loss"].index) == [*before, before[-1] + 5]


def test_a_fresh_process_gives_the_same_labels(model, tmp_path):
    model.save(tmp_path / "model", save_anndata=True)
    code = (
        "import sys; from scvi_cplmix import CplMixVI; "
        "print(*CplMixVI.load(sys.argv[1]).get_cell_type_assignments())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True)
    assert printed.split()[-300:] == list(model.get_cell_type_assignments())


def test_a_model_without_data(adata, model, probabilities, tmp_path):
    model.save(tmp_path / "model", prefix="a_")
    loaded = CplMixVI.load(tmp_path / "model", prefix="a_")
    assert_same_probabilities(loaded, probabilities, adata)
    assert loaded.history["elbo_train"].equals(model.history["elbo_train"])
    assert CplMixVI.load_registry(str(tmp_path / "model"), "a_")["model_name"] == "CplMixVI"
    with pytest.raises(InputError, match="Pass `adata`"):
        loaded.get_state()


def test_an_untrained_model_trains_after_loading(adata, probabilities, tmp_path):
    untrained(adata).save(tmp_path / "model")
    assert_same_probabilities(train(CplMixVI.load(tmp_path / "model", adata)), probabilities)


def test_a_failed_save_leaves_the_earlier_model(adata, model, tmp_path, monkeypatch):
    def fill_the_disk(content, path):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    model.save(tmp_path, overwrite=True, save_anndata=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="overwrite=True"):
        model.save(tmp_path)
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        trained(adata[:100].copy()).save(tmp_path, overwrite=True, save_anndata=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_backed_data_leaves_it_readable(adata, probabilities, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    model = trained(anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"))
    model.save(tmp_path / "model", save_anndata=True)
    assert_same_probabilities(model, probabilities)
    assert_same_probabilities(CplMixVI.load(tmp_path / "model"), probabilities)


def test_other_files_are_refused(model, tmp_path):
    with pytest.raises(InputError, match="no saved model"):
        CplMixVI.load(tmp_path)
    model.save(tmp_path, overwrite=True)
    content = torch.load(tmp_path / "model.pt", weights_only=True)
    content["attr_dict"]["format_version_"] = 99
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match="format version 99"):
        CplMixVI.load(tmp_path)
