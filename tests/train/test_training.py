"""Budgets, interrupts, divergence, devices and processes."""

import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from scvi_cplmix import RECIPES, CplMixVI, InputError
from scvi_cplmix._features import reader
from tests.helpers import ari_after_learning, small, train, trained, untrained


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, plan, *_):
        if trainer.global_step == self.step:
            self.action(plan)


def steps(model):
    return list(model.history["train_loss"].index)


def test_a_default_run_is_quiet_and_leaves_no_trace(adata, tmp_path, monkeypatch, capfd):
    def global_state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            logging.getLogger("lightning.pytorch").level,
            signal.getsignal(signal.SIGINT),
        )

    trained(small())  # the first run imports what torch loads lazily
    monkeypatch.chdir(tmp_path)
    before, environment = global_state(), dict(os.environ)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = untrained(adata)
        model.train(max_steps=60)
        model.annotate()
    assert [str(warning.message) for warning in caught] == []
    assert (global_state(), dict(os.environ)) == (before, environment)
    assert list(tmp_path.iterdir()) == []
    bar = capfd.readouterr().err
    assert all(part in bar for part in ("60/60", "<00:00", "types=3", "agreement="))
    assert "TPU" not in bar


def test_history_has_every_term_at_every_step(adata):
    history = trained(adata, max_steps=120).history
    assert {"elbo_train", "coupling_train", "agreement_train", "augmenter_loss_train"} < set(
        history
    )
    assert all(list(table.index) == [50, 100, 120] for table in history.values())
    assert history["n_types"].iloc[-1, 0] == 3
    assert (
        history["augmenter_loss_train"].iloc[-1, 0] < history["augmenter_loss_train"].iloc[0, 0] - 5
    )


def test_training_again_goes_on_in_training_mode_and_keeps_names(adata, tmp_path):
    model, modes = trained(adata), []
    model.rename_types({"1": "B"})
    named = model.get_cell_type_assignments() == "B"
    model.save(tmp_path / "model")
    for each in (model, CplMixVI.load(tmp_path / "model", adata)):
        train(
            each, 10, callbacks=[AtStep(0, lambda plan: modes.append(plan.mixture.arms.training))]
        )
        assert steps(each) == [30, 40]
        assert ((each.get_cell_type_assignments() == "B") == named).all()
    assert modes == [True, True]


def test_epochs_are_passes_and_no_minibatch_has_one_cell():
    adata = small(n_cells=129)
    model = train(untrained(adata), None, max_epochs=3, batch_size=128)
    assert steps(model) == [2, 4, 6]
    assert len(model.train_indices) == 129


def test_held_out_cells_are_evaluated_and_stay_held_out(adata):
    model = train(untrained(adata), train_size=0.8)
    held_out = model.validation_indices
    assert len(held_out) == 60
    assert not set(held_out) & set(model.train_indices)
    assert np.isfinite(model.history["elbo_validation"].to_numpy()).all()
    np.testing.assert_array_equal(train(model, train_size=0.8).validation_indices, held_out)


def test_early_stopping_ends_the_run_when_the_bound_stalls(adata):
    model = train(
        untrained(adata), None, max_epochs=100, batch_size=120, early_stopping=True, train_size=0.8
    )
    assert steps(model)[-1] < 200
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1


@pytest.mark.parametrize("step", [0, 10, 45])
def test_an_interrupt_leaves_a_usable_model_that_goes_on(adata, step):
    model, handler = untrained(adata), signal.getsignal(signal.SIGINT)
    interrupt = AtStep(step, lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.warns(UserWarning, match=f"stopped after {step} of 60 steps"):
        train(model, 60, callbacks=[interrupt])
    assert model.is_trained
    assert model.get_cell_type_assignments().notna().all()
    assert signal.getsignal(signal.SIGINT) == handler
    assert steps(train(model, None))[-1] == 60
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1


def test_a_checkpoint_resumes_after_a_crash(adata, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(
            untrained(adata), 140, checkpoint_dir=tmp_path, callbacks=[AtStep(60, lambda _: 1 / 0)]
        )
    resumed = CplMixVI.load(tmp_path, adata)
    assert steps(resumed) == [50]
    assert steps(train(resumed, None)) == [50, 100, 140]
    assert ari_after_learning(resumed, adata.obs["cell_type"]) == 1


@pytest.mark.parametrize(("step", "last_good"), [(55, 50), (110, 100)])
def test_a_non_finite_loss_stops_at_the_last_good_weights(adata, step, last_good):
    model = untrained(adata)
    poison = AtStep(step, lambda plan: plan.mixture.arms.centre.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=f"last good weights, from step {last_good}"):
        train(model, 120, callbacks=[poison])
    assert np.isfinite(model.get_state()).all()
    assert ari_after_learning(train(model, None), adata.obs["cell_type"]) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 0},
        {"max_epochs": 0},
        {"batch_size": 1},
        {"batch_size": 10**9},
        {"train_size": 0.01},
        {"train_size": 0.9, "validation_size": 0.5},
        {"plan_kwargs": {"weight_decay": 1}},
    ],
)
def test_bad_budgets_are_refused_before_training(adata, options):
    model = untrained(adata)
    with pytest.raises(InputError, match=next(iter(options))):
        model.train(**options)
    assert not model.is_trained


def test_large_data_train_on_a_sample_that_spans_a_sorted_file(monkeypatch):
    monkeypatch.setattr(reader, "MAX_SAMPLE_CELLS", 400)
    adata = small(n_cells=1500, proportions=[502, 498, 500])
    adata = adata[adata.obs["cell_type"].argsort().to_numpy()].copy()
    model = trained(adata)
    assert len(model.train_indices) == 400
    assert model.get_cell_type_assignments().value_counts(sort=False).tolist() == [502, 500, 498]


def test_mixed_precision(adata):
    assert (
        ari_after_learning(train(untrained(adata), precision="bf16-mixed"), adata.obs["cell_type"])
        == 1
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu(adata):
    model = untrained(adata)
    model.train(max_steps=60, accelerator="gpu")
    model.annotate()
    assert model.device.type == "cuda"
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook"])
def test_two_processes_end_with_equal_weights(tmp_path, strategy):
    script = Path(__file__).with_name("two_processes.py")
    subprocess.run([sys.executable, script, strategy, tmp_path], check=True, timeout=400)
    for recipe in ("default", "paper")[: 1 + (strategy == "ddp")]:
        first, second = (torch.load(tmp_path / f"{recipe}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert first["draw"] != second["draw"]
    adata = small()
    model = CplMixVI.load(tmp_path / "default", adata)
    assert steps(model) == [20]  # half of one process's steps
    assert ari_after_learning(model, adata.obs["cell_type"]) == 1


@pytest.mark.parametrize(
    ("batch_size", "n_steps", "expected"),
    [(128, None, 40), (5, None, 60), (2, None, 150), (128, 7, 7)],
)
def test_the_budget_is_one_pass_within_bounds(adata, batch_size, n_steps, expected):
    model = untrained(adata, recipe=replace(RECIPES["default"], n_steps=n_steps))
    assert steps(train(model, None, batch_size=batch_size))[-1] == expected
