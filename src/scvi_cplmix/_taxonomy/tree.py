"""The tree of classes, types and fine types: its nodes, and what each is called."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_lowercase

from scvi_cplmix._messages import InputError, examples


@dataclass(frozen=True)
class Node:
    """A group of cells. Its id is ``t3`` if it was found as type 3, and otherwise like ``n12``."""

    parent: str | None = None
    height: float = 0.0
    """At which its children join."""
    stability: float = math.nan
    """How well the arms found it, each from its own cells."""
    label: str = ""
    """What a type or a class is called until the user names it."""
    colour: int = 0
    is_type: bool = False
    was_type: bool = False
    """It was found as a type. It may since have been merged into another."""
    is_join: bool = False
    """A merge made it."""
    home: str | None = None
    """The parent that it had before a merge moved it."""


@dataclass(frozen=True)
class Tree:
    """No node has more than two children. One that a merge has emptied waits for their return."""

    nodes: dict[str, Node]
    leaves: list[str]
    """The finest nodes, in the order of the catalogue's rows."""
    class_height: float
    """Types that join below it are one class."""
    n_ids: int
    """The ids that were handed out. None is used twice."""
    given: dict[str, str] = field(default_factory=dict)
    """The user's names of nodes."""
    dropped: list[str] = field(default_factory=list)
    """Types as they were found."""

    def lineage(self, node: str | None) -> Iterator[str]:
        """A node, its parent, and so on up to the root."""
        while node is not None:
            yield node
            node = self.nodes[node].parent

    @cached_property
    def all_rows(self) -> dict[str, list[int]]:
        """The places among the `leaves` of those under each node, dropped or not."""
        rows = defaultdict(list)
        for row, leaf in enumerate(self.leaves):
            for node in self.lineage(leaf):
                rows[node].append(row)
        return dict(rows)

    @cached_property
    def rows(self) -> dict[str, list[int]]:
        """The same without the dropped ones, for the nodes that have any left."""
        gone = {row for node in self.dropped for row in self.all_rows[node]}
        kept = {node: [k for k in rows if k not in gone] for node, rows in self.all_rows.items()}
        return {node: rows for node, rows in kept.items() if rows}

    @cached_property
    def children(self) -> dict[str | None, list[str]]:
        """Those that are not dropped. The root is the child of `None`."""
        children: dict[str | None, list[str]] = {node: [] for node in (None, *self.rows)}
        for node in sorted(self.rows, key=self.rows.__getitem__):
            children[self.nodes[node].parent].append(node)
        return children

    @cached_property
    def types(self) -> list[str]:
        """The nodes of the default level."""
        types = (node for node in self.rows if self.nodes[node].is_type)
        return sorted(types, key=self.rows.__getitem__)

    def type_of(self, node: str) -> str | None:
        """The type that a node is or lies in. A node above the types has none."""
        return next((above for above in self.lineage(node) if self.nodes[above].is_type), None)

    def found_types(self, node: str) -> list[str]:
        """The types under a node, as they were before any merge."""
        lineages = (self.lineage(self.leaves[row]) for row in self.all_rows[node])
        above = (x for lineage in lineages for x in lineage if self.nodes[x].was_type)
        return list(dict.fromkeys(above))

    def is_named(self, node: str) -> bool:
        """Whether the user gave it a name other than ours for one of its types."""
        ours = [self.nodes[found].label for found in self.found_types(node)]
        return node in self.given and self.given[node] not in ours

    def are_nested(self, first: str, second: str) -> bool:
        """Whether one node lies within the other."""
        return first in self.lineage(second) or second in self.lineage(first)

    @cached_property
    def names(self) -> dict[str, str]:
        """What each node is called. Only nested nodes share a name, so no level repeats one."""
        names = dict(self.wanted_names)
        holders: dict[str, list[str]] = defaultdict(list)
        for node in sorted(self.rows, key=self._precedence):
            while not all(self.are_nested(node, other) for other in holders[names[node]]):
                names[node] += "'"
            holders[names[node]].append(node)
        return names

    def _precedence(self, node: str) -> tuple[bool, ...]:
        """Who gets a name that several nodes want, and who answers to it."""
        return node not in self.rows, not self.nodes[node].is_type, node not in self.given

    @cached_property
    def wanted_names(self) -> dict[str, str]:
        """The :attr:`names`, before any gets a mark because it is taken."""
        parts = defaultdict(list)
        names = {}
        for node in self.all_rows:
            home = self.type_of(node)
            if home in (None, node):
                names[node] = self.given.get(node, self.nodes[node].label or f"group {node[1:]}")
            else:
                parts[home].append(node)
        for home, nodes in parts.items():
            nodes.sort(key=lambda node: (len(self.all_rows[node]), self.all_rows[node]))
            for rank, node in enumerate(nodes):
                named = next(x for x in self.lineage(node) if x in self.given or x == home)
                name = self.given.get(named) or names[named]
                # With a dot or a digit, a spreadsheet would read "1.1" and "1.10" as one number.
                names[node] = name if named == node else f"{name}_{_letters(rank)}"
        return names

    @cached_property
    def _by_name(self) -> dict[str, str]:
        nodes = sorted(self.all_rows, key=self._precedence, reverse=True)
        return {self.names[node]: node for node in nodes}

    def find(self, key: object) -> str:
        """The node of a name or an id, or of the number under which a type was found."""
        named = self._by_name.get(str(key))
        if str(key) in self.all_rows and named not in (None, str(key)):
            raise InputError(
                f"{key!r} is the name of node {named!r}, and the id of {self.names[str(key)]!r}. "
                "Pass one of these two in its place."
            )
        for node in (named, str(key), f"t{key}"):
            if node is not None and node in self.all_rows:
                return node
        names = [self.names[node] for node in self.types]
        raise InputError(f"There is no type {key!r}. The types are {examples(names, 12)}.")

    @property
    def next_type_number(self) -> int:
        """The number for a type that is found later."""
        return 1 + max(int(node[1:]) for node in self.nodes if node.startswith("t"))


def _letters(rank: int) -> str:
    """From "a" to "z", then "aa", and so on."""
    rounds, letter = divmod(rank, len(ascii_lowercase))
    return (_letters(rounds - 1) if rounds else "") + ascii_lowercase[letter]
