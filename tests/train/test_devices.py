"""The GPU path. Without a GPU, tensors on "meta" stand in, which hold no values to read."""

import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from torch import distributed

from scvi_cplmix import _messages, _scvi
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._nn import layers
from scvi_cplmix._train.schedule import Schedule
from tests.helpers import small, train, trained, untrained

META = torch.device("meta")


@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "n_types": 3}])
def test_a_step_on_features_stays_on_the_device_and_never_waits_for_it(options):
    model = trained(small(), max_steps=1, **options)
    cells = model._read(None).collect(model.train_indices)[1]
    targets = torch.zeros(model.module.network.mixture.arms.n_arms, cells.n_cells, dtype=torch.long)
    schedule = Schedule(model.module.network.mixture, cells, model._fitted.progress, 16, targets)
    model.module.to(META).train()
    schedule.to(META)
    assert schedule.step()[0].device == META
    assert nearest_neighbours(cells.type_features.to(META)).device == META


def test_moving_the_module_leaves_the_features_beside_the_counts(adata):
    module = trained(adata, max_steps=1).module.to(META).network
    assert {tensor.device for tensor in module.mixture.state_dict().values()} == {META}
    assert {tensor.device.type for tensor in module.rna.state_dict().values()} == {"cpu"}


def test_auto_never_takes_mps(monkeypatch, adata):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = untrained(adata)
    model.train(max_steps=1, enable_progress_bar=False)
    assert model.device.type == _scvi.device("auto", "auto").type == "cpu"


def test_a_process_group_of_the_users_own_is_left_alone(monkeypatch, adata, tmp_path):
    monkeypatch.setattr(layers, "all_reduce", lambda *_: pytest.fail("reduced"))
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        assert train(untrained(adata), 2).is_trained
    finally:
        distributed.destroy_process_group()


def test_long_reads_show_progress(monkeypatch, model, capsys):
    model.get_state()
    assert "Reading" not in capsys.readouterr().err
    monkeypatch.setattr(_messages, "SECONDS_WITHOUT_PROGRESS", 0)
    model.get_state()
    assert "Reading cells" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_and_the_cpu_read_cells_alike():
    adata = small(n_batches=2)
    model = trained(adata, {"batch_key": "batch"})
    model.split_type("0", 2)
    assert model.device.type == "cuda"
    results = []
    for device in ("cuda", "cpu"):
        model.module.to(device)
        query = adata[:, 20:].copy()
        with pytest.warns(UserWarning, match="missing genes"):
            probabilities = model.get_cell_type_assignments(query, soft=True)
        results.append([probabilities, model.get_state(), model.get_normalized_expression()])
    for on_gpu, on_cpu in zip(*results, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)
