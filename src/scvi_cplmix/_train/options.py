"""The arguments of `train`, checked."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from scvi_cplmix._config import MAX_BATCH_SIZE, MIN_CELLS, Recipe, positive_number, whole_number
from scvi_cplmix._messages import InputError


@dataclass
class Options:
    """What the user asked of one call. `None` leaves a choice to the recipe."""

    max_epochs: int | None
    max_steps: int | None
    train_size: float | None
    validation_size: float | None
    batch_size: int | None
    early_stopping: bool
    plan_kwargs: dict[str, float]
    checkpoint_dir: str | PathLike[str] | None
    show_progress: bool
    trainer_kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_epochs", 1, None),
            ("max_steps", 1, None),
            ("batch_size", 2, MAX_BATCH_SIZE),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), low, high))
        if self.plan_kwargs.keys() - {"lr"}:
            raise InputError(f"`plan_kwargs` takes only 'lr', not {self.plan_kwargs}.")
        positive_number("plan_kwargs['lr']", self.plan_kwargs.get("lr", 1))

    def budget(self, recipe: Recipe, steps_left: int, steps_per_pass: int, n_steps: int) -> int:
        """The number of steps to take now. `n_steps` holds if nobody has asked for another."""
        limits = self.max_steps, self.max_epochs and self.max_epochs * steps_per_pass
        usual = recipe.n_epochs * steps_per_pass if recipe.n_epochs else n_steps
        return min(filter(None, limits), default=steps_left or usual)

    def split(self, rows: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Training and validation cells. The same shares give the same cells on every call."""
        train = 1 - (self.validation_size or 0) if self.train_size is None else self.train_size
        validation = 1 - train if self.validation_size is None else self.validation_size
        n_train = math.ceil(train * len(rows))
        if validation < 0 or train + validation > 1 + 1e-9 or n_train < MIN_CELLS:
            raise InputError(
                "`train_size` and `validation_size` are shares that add up to at most 1, and must "
                f"leave {MIN_CELLS} cells to train on."
            )
        shuffled = np.random.default_rng(seed).permutation(rows)
        held_out = shuffled[n_train:][: math.ceil(validation * len(rows))]
        return np.sort(shuffled[:n_train]), np.sort(held_out)
