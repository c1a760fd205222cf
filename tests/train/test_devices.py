"""What can be checked of the GPU path without one. Tensors on "meta" hold no values to read."""

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from torch import distributed

from scvi_cplmix import _messages, _scvi
from scvi_cplmix._nn import layers
from scvi_cplmix._partition.neighbours import nearest_neighbours
from scvi_cplmix._train.schedule import Schedule
from tests.helpers import small, train, trained, untrained

META = torch.device("meta")


@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "n_types": 3}])
def test_a_step_stays_on_the_device_and_never_waits_for_it(options):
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
