"""A trained model's types: their names, their leaves and their tree."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import one_of, whole_number
from scvi_cplmix._discovery import consensus
from scvi_cplmix._features.cells import group_sums
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._taxonomy.routing import Division, Routing
from scvi_cplmix._taxonomy.summaries import Summaries

LEVELS = ("coarse", "default", "fine")
NO_TYPE = -1
N_NAMES_IN_LABEL = 3


class Level(NamedTuple):
    """One cut through the tree."""

    names: list[str]
    of_leaf: Tensor
    """The place of each leaf among the names, or `NO_TYPE` if it was dropped."""

    def sums(self, per_leaf: Tensor) -> Tensor:
        """Add up the rows of the leaves within each name."""
        kept = self.of_leaf != NO_TYPE
        return group_sums(per_leaf[kept], self.of_leaf[kept], len(self.names))

    def means(self, per_leaf: Tensor, sizes: Tensor) -> Tensor:
        """The mean row of each name, over its cells."""
        weights = sizes.clamp_min(1)[:, None].to(per_leaf)
        return self.sums(per_leaf * weights) / self.sums(weights)

    def of_cells(self, leaves: np.ndarray) -> np.ndarray:
        """From the cells' leaves, where -1 stays -1."""
        return np.append(self.of_leaf.numpy(), NO_TYPE)[leaves]


@dataclass(frozen=True)
class Catalogue:
    """One row for each leaf of the tree. Leaves that have one name form a type."""

    leaf_names: list[str]
    ids: list[int]
    """The number that the leaf's type got when found. It never changes, and sets the colour."""
    dropped: list[bool]
    categories: Tensor
    """The arms' category under which the leaf's cells have their state."""
    stability: Tensor
    """How well the arms found the leaf's group at each of the `LEVELS`, before coupling."""
    distances: Tensor
    """Leaves by leaves: the height at which they join in the tree."""
    coarse_height: float
    summaries: Summaries
    routing: Routing

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Catalogue":
        """The reverse of :func:`dataclasses.asdict`."""
        divisions = [Division(**division) for division in saved["routing"]["divisions"]]
        routing = Routing(**saved["routing"] | {"divisions": divisions})
        saved = saved | {"summaries": Summaries(**saved["summaries"]), "routing": routing}
        return cls(**saved)

    def take(self, leaves: Tensor, routing: Routing) -> "Catalogue":
        """Some of the leaves, in any order and also repeatedly, with a `routing` to them."""
        lists: dict[str, Any] = {
            name: [getattr(self, name)[k] for k in leaves]
            for name in ("leaf_names", "ids", "dropped")
        }
        return replace(
            self,
            **lists,
            categories=self.categories[leaves],
            stability=self.stability[leaves],
            distances=self.distances[leaves][:, leaves],
            summaries=self.summaries.take(leaves),
            routing=routing,
        )

    @cached_property
    def default(self) -> Level:
        """The types."""
        kept = [
            None if gone else name for name, gone in zip(self.leaf_names, self.dropped, strict=True)
        ]
        place = {name: k for k, name in enumerate(dict.fromkeys(filter(None, kept)))}
        return Level(list(place), torch.tensor([place.get(name or "", NO_TYPE) for name in kept]))

    @property
    def names(self) -> list[str]:
        """The names of the types."""
        return self.default.names

    def position(self, name: object) -> int:
        """The place of a type among :attr:`names`."""
        if str(name) not in self.names:
            raise InputError(
                f"There is no type {name!r}. The types are {examples(self.names, 12)}."
            )
        return self.names.index(str(name))

    def leaves_of(self, name: object) -> Tensor:
        """A mask of a type's leaves."""
        return self.default.of_leaf == self.position(name)

    def linkage(self) -> np.ndarray:
        """The tree of the types, in scipy's format."""
        return consensus.linkage(self._type_distances())

    def level(self, level: str = "default", n_types: int | None = None) -> Level:
        """One of the `LEVELS`, or the cut that leaves `n_types`. All cuts are nested."""
        one_of("level", level, LEVELS)
        n_default, n_fine = len(self.names), self.dropped.count(False)
        if n_types is not None and level != "default":
            raise InputError("Pass `level` or `n_types`, not both.")
        if n_types is None:
            n_coarse = n_default - int((self.linkage()[:, 2] < self.coarse_height).sum())
            n_types = (n_coarse, n_default, n_fine)[LEVELS.index(level)]
        if whole_number("n_types", n_types, 1, n_fine) == n_default:
            return self.default
        return self._above(n_types) if n_types < n_default else self._below(n_types)

    def _type_distances(self) -> np.ndarray:
        rows = self.default.means(self.distances.double(), self.summaries.sizes)
        return self.default.means(rows.T, self.summaries.sizes).numpy()

    def _above(self, n_groups: int) -> Level:
        group = torch.from_numpy(consensus.cut(self._type_distances(), n_groups))
        sizes = group_sums(self.default.sums(self.summaries.sizes), group, n_groups)
        order = sizes.argsort(stable=True, descending=True)
        names = [joined([self.names[k] for k in (group == g).nonzero()[:, 0]]) for g in order]
        places = torch.cat([order.argsort()[group], torch.tensor([NO_TYPE])])
        return Level(distinct(names), places[self.default.of_leaf])

    def _below(self, n_groups: int) -> Level:
        types = self.default.of_leaf.numpy()
        kept = np.flatnonzero(types != NO_TYPE)
        kept = kept[types[kept].argsort(kind="stable")]
        distances = self.distances.double().numpy()[np.ix_(kept, kept)]
        apart = types[kept, None] != types[kept]
        group = consensus.cut(distances + apart * (distances.max() + 1), n_groups)
        rank = np.arange(len(kept)) - np.searchsorted(types[kept], types[kept])
        names, of_leaf = [], torch.full((len(types),), NO_TYPE)
        for place, g in enumerate(dict.fromkeys(group)):
            members, name = kept[group == g], self.leaf_names[kept[group == g][0]]
            is_whole = len(members) == (types == types[members[0]]).sum()
            names.append(name if is_whole else joined([f"{name}.{k}" for k in rank[group == g]]))
            of_leaf[members] = place
        return Level(distinct(names), of_leaf)


def distinct(names: list[str]) -> list[str]:
    """The names, with a mark on any that an earlier one has. A user's name may look like ours."""
    result: dict[str, None] = {}
    for name in names:
        while name in result:
            name += "'"
        result[name] = None
    return list(result)


def joined(names: list[str]) -> str:
    """One name for a group of types."""
    n_more = len(names) - N_NAMES_IN_LABEL
    return "+".join(names[:N_NAMES_IN_LABEL]) + f" and {n_more} more" * (n_more > 0)
