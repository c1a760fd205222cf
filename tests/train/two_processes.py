"""Trains in two CPU processes, which each write down their final weights."""

import os
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback

from scvi_cplmix import CplMixVI, datasets
from scvi_cplmix._fitting import start


class Record(Callback):
    def __init__(self, stem):
        self.stem = stem

    def on_train_end(self, trainer, plan):
        record = {"weights": plan.mixture.state_dict(), "draw": float(torch.rand(()))}
        torch.save(record, f"{self.stem}{trainer.global_rank}.pt")


if __name__ == "__main__":
    strategy, folder = sys.argv[1], Path(sys.argv[2])
    adata = datasets.simulate(300, 200, 3, type_strength=1.5)
    if os.environ.get("LOCAL_RANK") == "1":
        start.fit_features = None  # the first process works out the start for all
    CplMixVI.setup_anndata(adata)
    for recipe, n_types in [("default", None), ("paper", 3)][: 1 + (strategy == "ddp")]:
        model = CplMixVI(adata, n_types, recipe=recipe)
        model.train(
            max_steps=None if recipe == "default" else 40,
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            callbacks=[Record(folder / recipe)],
        )
        model.save(folder / recipe, overwrite=True)
