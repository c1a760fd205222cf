import errno
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from scvi_cplmix import CplMixVI, InputError
from tests.helpers import assert_same_probabilities, refused, small, train, trained, untrained

SAVED = sorted((Path(__file__).parent / "saved").iterdir())


@pytest.mark.parametrize("folder", SAVED, ids=lambda folder: folder.name)
def test_released_formats_open_whole(folder):
    model = CplMixVI.load(folder, accelerator="cpu")
    adata = model.adata
    model.annotate(key_added="now")
    assert list(adata.obs["now"]) == list(adata.obs["cplmix"])
    assert "L2/3 IT" in model.type_names
    for level in {"cplmix_coarse", "cplmix_fine"} & set(adata.obs):
        now = adata.obs[level.replace("cplmix", "now")]
        assert adjusted_rand_score(adata.obs[level].cat.codes, now.cat.codes) == 1
    assert model.get_type_tree().query("default")["name"].isin(model.type_names).all()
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
    with pytest.raises(InputError, match="loaded without data"):
        loaded.get_state()


def test_an_untrained_model_trains_after_loading(adata, probabilities, tmp_path):
    untrained(adata).save(tmp_path / "model")
    assert_same_probabilities(train(CplMixVI.load(tmp_path / "model", adata)), probabilities)


def test_a_failed_save_leaves_the_earlier_model(adata, model, tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    model.save(tmp_path, overwrite=True, save_anndata=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="overwrite=True"):
        model.save(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"Nothing was saved.*No space"):
        trained(adata[:100].copy()).save(tmp_path, overwrite=True, save_anndata=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_other_files_are_refused(model, tmp_path):
    with pytest.raises(InputError, match="no saved model"):
        CplMixVI.load(tmp_path)
    model.save(tmp_path, overwrite=True)
    content = torch.load(tmp_path / "model.pt", weights_only=True)
    content["attr_dict"]["format_version_"] = 99
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match="format version 99"):
        CplMixVI.load(tmp_path)


@pytest.mark.parametrize("length", [0, 10, 5000, -20])
def test_a_truncated_file_is_named(model, tmp_path, length):
    model.save(tmp_path, overwrite=True)
    path = tmp_path / "model.pt"
    path.write_bytes(path.read_bytes()[:length])
    with refused("damaged"):
        CplMixVI.load(tmp_path)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("read", [CplMixVI.load, CplMixVI.load_registry])
def test_no_code_in_a_file_is_run(tmp_path, read):
    torch.save({"attr_dict": MakesAFile(tmp_path / "ran")}, tmp_path / "model.pt")
    with refused("None of it was run"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_numpy_scalars_in_a_file_are_read(model, tmp_path):
    model.save(tmp_path, overwrite=True)
    content = torch.load(tmp_path / "model.pt", weights_only=True)
    content["attr_dict"]["settings_"]["recipe"]["coupling_weight"] = np.float64(3)
    content["attr_dict"]["catalogue_"]["tree"]["given"]["t0"] = np.str_("B")
    torch.save(content, tmp_path / "model.pt")
    assert CplMixVI.load(tmp_path).type_names[0] == "B"


def test_checkpoints_spare_another_model_but_not_their_own(adata, model, tmp_path):
    model.save(tmp_path, overwrite=True, save_anndata=True)
    before = (tmp_path / "model.pt").read_bytes()
    with refused("holds another model"):
        train(untrained(adata), checkpoint_dir=tmp_path)
    assert (tmp_path / "model.pt").read_bytes() == before
    train(CplMixVI.load(tmp_path), 5, checkpoint_dir=tmp_path)
    resumed = CplMixVI.load(tmp_path)
    assert resumed.history["train_loss"].index[-1] == 35
    assert resumed.adata.n_obs == 300


def test_a_model_never_opens_on_the_data_of_the_one_it_replaced(model, tmp_path):
    model.save(tmp_path, overwrite=True, save_anndata=True)
    trained(small(n_cells=90, seed=4), max_steps=1).save(tmp_path, overwrite=True)
    assert CplMixVI.load(tmp_path).adata is None
    (kept,) = tmp_path.glob("*.h5ad")
    assert kept.name.startswith("replaced_")
    assert anndata.read_h5ad(kept).n_obs == 300
    kept.rename(tmp_path / "adata.h5ad")
    assert CplMixVI.load(tmp_path).adata is None


def test_training_without_data_says_how_to_give_some(model, tmp_path):
    model.save(tmp_path, overwrite=True)
    with refused(r"loaded without data.*CplMixVI.load\(path, adata\)"):
        CplMixVI.load(tmp_path).train()


def test_a_format_1_run_that_had_not_found_its_types_starts_again(tmp_path):
    folder = SAVED[0].with_name("format_1_graph")
    content = torch.load(folder / "model.pt", weights_only=True)
    content["attr_dict"]["progress_"] |= {"revised": False, "steps_planned": 160}
    torch.save(content, tmp_path / "model.pt")
    adata = anndata.read_h5ad(folder / "adata.h5ad")
    model = CplMixVI.load(tmp_path, adata)
    assert list(model.get_cell_type_assignments()) == list(adata.obs["cplmix"])
    assert train(model, None).get_type_report()["stability"].notna().all()
