"""A trained model's types: their tree, what their leaves are like, and the way there."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._features.cells import group_sums
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._taxonomy import levels
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level, LevelKey
from scvi_cplmix._taxonomy.profiles import Profiles
from scvi_cplmix._taxonomy.routing import Division, Routing
from scvi_cplmix._taxonomy.summaries import Summaries
from scvi_cplmix._taxonomy.tree import Node, Tree


@dataclass(frozen=True)
class Catalogue:
    """The tables have one row for each leaf of the tree."""

    tree: Tree
    categories: Tensor
    """The arms' category under which the leaf's cells have their state."""
    summaries: Summaries
    routing: Routing
    profiles: Profiles
    types_at: LevelKey = "default"
    """The level whose nodes count as the types. Only a passing view of a model has another."""

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Catalogue":
        """The reverse of :func:`dataclasses.asdict`."""
        nodes = {node: Node(**fields) for node, fields in saved["tree"]["nodes"].items()}
        divisions = [Division(**division) for division in saved["routing"]["divisions"]]
        return cls(
            Tree(**saved["tree"] | {"nodes": nodes}),
            saved["categories"],
            Summaries(**saved["summaries"]),
            Routing(**saved["routing"] | {"divisions": divisions}),
            Profiles(**saved["profiles"]),
        )

    def at(self, level: LevelKey) -> "Catalogue":
        """The view whose types are the nodes of a level."""
        return replace(self, types_at=level)

    @cached_property
    def default(self) -> Level:
        """The types."""
        return self.level(self.types_at)

    def level(self, level: LevelKey) -> Level:
        """A level by its name or its number of groups."""
        return levels.cut(self.tree, level)

    @property
    def names(self) -> list[str]:
        """The names of the types."""
        return self.default.names

    @property
    def n_leaves(self) -> int:
        """The number of rows."""
        return len(self.categories)

    def type_of_leaves(self) -> Tensor:
        """A number for each leaf's type. Each dropped leaf has one of its own."""
        own = len(self.names) + torch.arange(self.n_leaves)
        return own.where(self.default.of_leaf == NO_TYPE, self.default.of_leaf)

    def likeliest(self, of_leaves: Tensor) -> Tensor:
        """Each cell's most probable leaf within its most probable category, which no edit moves."""
        of_categories = group_sums(of_leaves.T, self.categories, int(self.categories.max()) + 1)
        return of_leaves.where(self.categories == of_categories.argmax(0)[:, None], -1).argmax(1)

    def position(self, name: object) -> int:
        """The place of a type among :attr:`names`."""
        if str(name) not in self.names:
            raise InputError(
                f"There is no type {name!r}. The types are {examples(self.names, 12)}."
            )
        return self.names.index(str(name))

    def stability(self, nodes: list[str]) -> np.ndarray:
        """Of some nodes. One that the user made by joining types has their mean, over cells."""
        tree = self.tree
        sizes = self.summaries.sizes.clamp_min(1).numpy()
        means = []
        for node in nodes:
            parts = tree.found_types(node) if tree.nodes[node].is_join else [node]
            weights = [sizes[tree.all_rows[part]].sum() for part in parts]
            means.append(np.average([tree.nodes[part].stability for part in parts], 0, weights))
        return np.array(means, np.float32)
