"""Runs a schedule under Lightning, on any device and in any number of processes."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from tqdm.auto import tqdm

from scvi_cplmix._fitted.progress import SCVI_NAMES
from scvi_cplmix._nn.layers import N_PROCESSES
from scvi_cplmix._seeding import reseed
from scvi_cplmix._train.reconstruction import Validation
from scvi_cplmix._train.schedule import Schedule

PATIENCE = 3
MIN_IMPROVEMENT = 1e-3


class Plan(LightningModule):
    """Takes the steps, logs once an epoch, and keeps the last weights that were finite."""

    def __init__(
        self,
        schedule: Schedule,
        *,
        learning_rate: float,
        seed: int,
        validation: Validation | None,
        early_stopping: bool,
        show_progress: bool,
        after_epoch: Callable[[], None] | None,
    ):
        super().__init__()
        self.schedule, self.mixture = schedule, schedule.mixture
        self.learned = schedule.learned
        self.learning_rate, self.seed, self.validation = learning_rate, seed, validation
        self.early_stopping, self.show_progress = early_stopping, show_progress
        self.after_epoch = after_epoch
        self.terms: dict[str, list[Tensor]] = defaultdict(list)
        self.watched: list[float] = []
        self._keep_weights()

    def get_extra_state(self) -> dict[str, Any]:
        """Progress travels with the weights, also back from a spawned process."""
        return asdict(self.schedule.progress)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the progress in place."""
        vars(self.schedule.progress).update(state)

    def configure_optimizers(self) -> Any:
        """Adam, with a learning rate that the schedule sets at each step."""
        # Under mixed precision, Lightning cannot clip the gradients of a fused optimiser.
        optimizer, scheduler = self.schedule.optimizer(
            self.learning_rate, fused=not self.trainer.gradient_clip_val
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self) -> None:
        """Give each process, and each continued run, minibatches of its own."""
        progress = self.schedule.progress
        reseed(hash((self.seed, progress.steps_done, self.global_rank)) % 2**32, self.device)
        self.schedule.to(self.device)
        self.bar = tqdm(
            desc="Training",
            initial=progress.steps_done,
            total=progress.steps_planned,
            unit="step",
            disable=not (self.show_progress and self.trainer.is_global_zero),
        )

    def training_step(self, *_: object) -> Tensor:
        """The loss of a minibatch, which the schedule draws from cells on the device."""
        context = copy_context()
        context.run(N_PROCESSES.set, self.trainer.world_size)
        loss, terms = context.run(self.schedule.step)
        for name, term in terms.items():
            self.terms[name].append(term.detach())
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        """Count the step."""
        self.schedule.progress.steps_done += 1
        self.bar.update()

    def on_train_epoch_end(self) -> None:
        """Add a row to the history."""
        self._require_finite()
        progress = self.schedule.progress
        row = {f"{name}_train": torch.stack(terms).mean() for name, terms in self.terms.items()}
        self.terms.clear()
        if self.validation is not None:
            row["elbo_validation"] = self.validation.loss(self.mixture).to(self.device)
        means = self.trainer.strategy.reduce(torch.stack(list(row.values()))).tolist()
        logged = dict(zip(row, means, strict=True))
        logged |= {"step": progress.steps_done, "n_types": self.mixture.arms.n_types}
        progress.history.append(logged)
        self.log_dict({SCVI_NAMES.get(name, name): float(value) for name, value in logged.items()})
        self.bar.set_postfix(
            types=logged["n_types"], agreement=f"{logged.get('agreement_train', 1):.0%}"
        )
        if self.early_stopping and self._has_converged(logged):
            self.trainer.should_stop = True
            progress.steps_planned = progress.steps_done
        self._keep_weights()
        if self.after_epoch is not None and self.trainer.is_global_zero:
            self.after_epoch()

    def on_train_end(self) -> None:
        """Close the progress bar. A run that a callback ended has no steps left."""
        if self.trainer.should_stop:
            self.schedule.progress.steps_planned = self.schedule.progress.steps_done
        self.bar.close()

    def _has_converged(self, logged: dict[str, float]) -> bool:
        self.watched.append(logged.get("elbo_validation", logged["elbo_train"]))
        earlier, recent = self.watched[:-PATIENCE], self.watched[-PATIENCE:]
        return bool(earlier) and min(recent) > min(earlier) - MIN_IMPROVEMENT * abs(min(earlier))

    def _keep_weights(self) -> None:
        self.last_good = deepcopy(self.learned.state_dict()), self.schedule.progress.steps_done

    def _require_finite(self) -> None:
        tensors = [*self.terms["loss"], *self.learned.parameters()]
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
        if not self.trainer.strategy.reduce_boolean_decision(bool(finite)):
            weights, self.schedule.progress.steps_done = self.last_good
            self.learned.load_state_dict(weights)
            raise FloatingPointError(
                "Training stopped because the loss became NaN or infinite. The model is back at "
                f"its last good weights, from step {self.schedule.progress.steps_done}. Train "
                "again with a lower learning rate, such as `plan_kwargs={'lr': 1e-4}`."
            )
