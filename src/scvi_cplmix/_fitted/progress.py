"""How far training has come."""

from dataclasses import dataclass, field
from uuid import uuid4

import pandas as pd

SCVI_NAMES = {"loss_train": "train_loss"}


@dataclass
class Progress:
    """How far training has come. It is saved with the model, so that training can go on."""

    model_id: str = field(default_factory=lambda: uuid4().hex)
    """Stays the same through training and edits, and tells this model's files from others."""
    revisions: list[str] = field(default_factory=list)
    """A mark for each edit and each call of `train`. Copies that went other ways differ in them."""
    steps_done: int = 0
    steps_planned: int = 0
    data_digest: str = ""
    """Tells the cells that training started on from any others. It is empty until then."""
    merge_scores: list[float] = field(default_factory=list)
    """The score of each merge, from the clusters down to one type. The default level ends at 0."""
    merge_sides: list[list[list[int]]] = field(default_factory=list)
    """For each merge, the categories on either side."""
    n_types_wanted: int = 0
    """The number of types that the data asked for, before any ceiling."""
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        """What remains of the planned budget."""
        return self.steps_planned - self.steps_done

    @property
    def share_done(self) -> float:
        """From 0 at the first step to 1 after the last."""
        return self.steps_done / self.steps_planned

    def add_steps(self, n_steps: int, logged: dict[str, float]) -> None:
        """Record steps that were taken beside the planned ones."""
        self.steps_done += n_steps
        self.steps_planned += n_steps
        self.history.append({"step": self.steps_done} | logged)

    def follows(self, other: "Progress") -> bool:
        """Whether this is the same model as the other, with all of its edits and steps."""
        if self.model_id != other.model_id or self.steps_done < other.steps_done:
            return False
        return self.revisions[: len(other.revisions)] == other.revisions

    def tables(self) -> dict[str, pd.DataFrame]:
        """One table for each logged value, by step, as scvi-tools keeps its history."""
        if not self.history:
            return {}
        table = pd.DataFrame(self.history).set_index("step")
        table = table.rename(columns=SCVI_NAMES)
        return {name: table[[name]].dropna() for name in table}
