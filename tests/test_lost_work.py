"""Saves that meet other saves, are killed, or hold cells that lie on disk."""

import copy
import gc
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import mudata
import pytest
from lightning.pytorch import Callback

from scvi_cplmix import CplMixVI, InputError
from scvi_cplmix._io import cells
from tests.helpers import assert_same_probabilities, refused, small, train, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def other():
    return trained(small(n_cells=200, n_types=2, seed=4), max_steps=1)


def opened(folder):
    model = CplMixVI.load(folder)
    return len(model.type_names), model.adata.n_obs


def listing(folder):
    return {path.name for path in folder.iterdir()} - {".lock"}


def test_saves_and_loads_at_once_never_mix_models(model, other, tmp_path, monkeypatch):
    def slowly(path, target):
        moved = replace(path, target)
        time.sleep(0.03)
        return moved

    def save(which):
        for _ in range(6):
            which.save(tmp_path, overwrite=True, save_anndata=True)

    model.save(tmp_path, save_anndata=True)
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", slowly)
    with ThreadPoolExecutor(2) as pool:
        saves, seen = [pool.submit(save, which) for which in (model, other)], set()
        while not all(future.done() for future in saves):
            seen.add(opened(tmp_path))
            time.sleep(0.02)
        assert [future.result() for future in saves] == [None, None]
    assert seen | {opened(tmp_path)} <= {(3, 300), (2, 200)}


def test_of_two_saves_without_overwrite_one_is_refused(model, other, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(which.save, tmp_path, save_anndata=True) for which in (model, other)]
    assert {type(future.exception()) for future in saves} == {type(None), InputError}


def test_a_save_killed_at_any_point_leaves_one_whole_model(model, other, tmp_path, monkeypatch):
    folder, killed = tmp_path / "model", []

    def with_snapshots(function):
        def call(*arguments):
            result = function(*arguments)
            killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
            return result

        return call

    model.save(folder, save_anndata=True)
    with monkeypatch.context() as patch:
        for owner, name in ((Path, "write_bytes"), (cells, "write"), (Path, "replace")):
            patch.setattr(owner, name, with_snapshots(getattr(owner, name)))
        other.save(folder, overwrite=True, save_anndata=True)
    assert list(map(opened, killed)) == [(3, 300), (3, 300), (2, 200), (2, 200)]
    for snapshot in killed:
        before = opened(snapshot)
        CplMixVI.load(snapshot).save(snapshot, overwrite=True)
        assert listing(snapshot) == {"model.pt", "adata.h5ad"}
        assert opened(snapshot) == before


def test_a_first_save_that_failed_can_be_tried_again(adata, tmp_path):
    model = trained(adata, max_steps=1)
    adata.uns["unwritable"] = object()
    with pytest.raises(Exception, match="unwritable"):
        model.save(tmp_path / "model", save_anndata=True)
    assert listing(tmp_path / "model") == set()
    model.save(tmp_path / "model")
    assert listing(tmp_path / "model") == {"model.pt"}


EDITS = {
    "rename": lambda model: model.rename_types({"1": "B"}),
    "drop": lambda model: model.drop_types("1"),
    "split": lambda model: model.split_type("0", 2),
    "train": lambda model: train(model, 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_checkpoints_of_an_older_copy_undo_nothing(model, tmp_path, edit):
    older, newer = copy.deepcopy(model), copy.deepcopy(model)
    EDITS[edit](newer)
    newer.save(tmp_path)
    before = (tmp_path / "model.pt").read_bytes()
    for _ in range(2):  # nor once it has taken more steps than the other
        with refused("edits or training that this copy of it lacks"):
            train(older, checkpoint_dir=tmp_path)
        train(older, 5)
    assert (tmp_path / "model.pt").read_bytes() == before
    newer.rename_types({"2": "T"})
    train(train(newer, 2, checkpoint_dir=tmp_path), 2, checkpoint_dir=tmp_path)
    assert CplMixVI.load(tmp_path).type_names == newer.type_names


def test_names_that_are_saved_during_a_run_survive_it(model, tmp_path):
    class NamesTheCheckpoint(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 55:
                named = CplMixVI.load(tmp_path)
                named.rename_types({"1": "B"})
                named.save(tmp_path, overwrite=True)

    with pytest.warns(UserWarning, match="goes on without a checkpoint"):
        train(copy.deepcopy(model), 60, checkpoint_dir=tmp_path, callbacks=[NamesTheCheckpoint()])
    assert "B" in CplMixVI.load(tmp_path).type_names


def on_disk(adata, folder, form):
    adata.raw, adata.layers["more"] = adata.copy(), adata.X.copy()
    adata.write_h5ad(path := folder / "cells.h5ad")
    if form == "lazy zarr":
        adata.write_zarr(path := folder / "cells.zarr")
    if form.startswith("lazy"):
        return anndata.experimental.read_lazy(path)
    if form == "backed mudata":
        mudata.MuData({"rna": adata}).write_h5mu(path := folder / "cells.h5mu")
        return mudata.read_h5mu(path, backed="r")
    return anndata.read_h5ad(path, backed="r")


@pytest.mark.parametrize("form", ["view", "modality", "backed modality"])
def test_parts_of_files_are_copied(adata, probabilities, tmp_path, form):
    if form == "view":
        data = on_disk(adata, tmp_path, "backed")[:300]
    else:
        mudata.MuData({"rna": adata, "more": adata[:, :5].copy()}).write_h5mu(tmp_path / "m.h5mu")
        data = mudata.read_h5mu(tmp_path / "m.h5mu", backed="backed" in form)["rna"]
        gc.collect()  # the other modality
    assert_same_probabilities(copy.deepcopy(trained(data)), probabilities)


@pytest.mark.parametrize("form", ["backed", "lazy h5ad", "lazy zarr", "backed mudata"])
def test_cells_on_disk_are_saved_copied_and_pickled(adata, probabilities, tmp_path, form):
    data = on_disk(adata, tmp_path, form)
    (CplMixVI.setup_mudata if "mudata" in form else CplMixVI.setup_anndata)(data)
    model = train(CplMixVI(data))
    model.annotate()
    model.save(tmp_path / "model", save_anndata=True)
    loaded = CplMixVI.load(tmp_path / "model")
    copies = copy.deepcopy(model), copy.deepcopy(loaded), pickle.loads(pickle.dumps(model))
    for twin in (loaded, *copies):
        assert_same_probabilities(twin, probabilities)
        assert list(twin.adata.obs["cplmix"].values) == list(probabilities.idxmax(axis=1))
        twin.annotate(key_added="twin")
    assert "twin" not in data.obs.columns
    assert_same_probabilities(model, probabilities)
    saved = loaded.adata["rna"] if "mudata" in form else loaded.adata
    assert (saved.raw.X != adata.X).nnz == (saved.layers["more"] != adata.X).nnz == 0


def test_a_pickle_whose_file_is_gone_keeps_the_model(adata, probabilities, tmp_path):
    pickled = pickle.dumps(trained(on_disk(adata, tmp_path, "backed")))
    (tmp_path / "cells.h5ad").unlink()
    with pytest.warns(UserWarning, match="cells cannot be opened"):
        model = pickle.loads(pickled)
    assert_same_probabilities(model, probabilities, adata)
