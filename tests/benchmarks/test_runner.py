import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import cells, graphs, speed
from benchmarks.metrics import score_partition
from benchmarks.runner import read_results, summarise
from scvi_cplmix._data.simulation import Planted
from tests.helpers import small


def test_scores_by_hand():
    scores = score_partition(list("aaaabbc"), [1, 1, 1, 0, 0, 0, 0])
    assert scores["accuracy"] == pytest.approx(5 / 7)
    assert scores["macro_f1"] == pytest.approx((6 / 7 + 4 / 6 + 0) / 3)


def test_ncrr_by_hand():
    hidden, known = np.array([[[0, 1, 0, 0, 1]], [[1, 0, 0, 0, 0]]], bool)
    assert graphs.ncrr(np.array([[0, 1, 2, 3, 3]]), hidden, known) == pytest.approx(1.25 / 1.5)


def test_the_command_takes_any_folder_and_resumes(tmp_path):
    small().write_h5ad(tmp_path / "007.h5ad")
    out = tmp_path / "results.csv"
    command = [sys.executable, "-m", "benchmarks", "cells", "--data", tmp_path, "--out", out]
    for seeds in (["0"], ["0", "1"]):
        printed = subprocess.check_output(
            [*command, "--methods", "kmeans", "--seeds", *seeds],
            cwd=Path(__file__).parents[2],
            text=True,
        )
        assert printed.count("kmeans") == 1
    assert set(read_results(out)["dataset"]) == {"007"}
    assert summarise(out, None).loc["kmeans", ["ari", "n_types"]].tolist() == [1, 3]


@pytest.mark.parametrize("method", ["jointvae", "cascadevae"])
def test_methods_label_every_cell(adata, method):
    labels = cells.METHODS[method](cells.Task(adata, None, 0, paper_epochs=2))[0]
    assert labels.shape == (300,)
    assert labels.max() < 3


def test_the_atlas_is_sorted_by_type(tmp_path):
    import anndata

    speed.write_atlas(
        tmp_path / "atlas.h5ad", Planted(2000, 2000, [(2000 - 100) / 19] * 19 + [100])
    )
    atlas = anndata.read_h5ad(tmp_path / "atlas.h5ad")
    assert atlas.X.shape == (2000, 2000)
    assert atlas.obs["cell_type"].cat.codes.is_monotonic_increasing
    assert (atlas.obs["cell_type"] == "type 19").sum() == 100
