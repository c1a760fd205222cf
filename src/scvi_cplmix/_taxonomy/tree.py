"""The tree of classes, types and fine types: its nodes, and what each is called."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True)
class Tree:
    """What was found, and the user's edits on top of it. So an edit can be undone."""

    found: dict[str, Node]
    leaves: list[str]
    """The finest nodes, in the order of the catalogue's rows."""
    class_height: float
    """Types that join below it are one class."""
    n_ids: int
    """The ids that were handed out. None is used twice."""
    given: dict[str, str] = field(default_factory=dict)
    """The user's names of nodes."""
    joins: dict[str, list[str]] = field(default_factory=dict)
    """Each type that the user made of several, and those. It hangs where the first one hung."""
    dropped: list[str] = field(default_factory=list)
    """Types as they were found."""

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The nodes that were found, and those of the joins. None has more than two children."""
        nodes = dict(self.found)
        for join, (lower, *others) in self.joins.items():
            place = self.found[lower]
            links = [*(f"{join}_{k}" for k in range(1, len(others))), join]
            for link, other in zip(links, others, strict=True):
                for part in (lower, other):
                    nodes[part] = replace(nodes[part], parent=link, is_type=False)
                height = max(nodes[lower].height, nodes[other].height)
                nodes[link] = replace(place, height=height, stability=math.nan)
                lower = link
        return nodes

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
        """The types under a node, as they were before any join."""
        lineages = (self.lineage(self.leaves[row]) for row in self.all_rows[node])
        as_found = (above for lineage in lineages for above in lineage if above in self.found)
        return list(dict.fromkeys(above for above in as_found if self.found[above].is_type))

    def is_named(self, node: str) -> bool:
        """Whether the user gave it a name other than ours."""
        return self.given.get(node, self.nodes[node].label) != self.nodes[node].label

    def are_nested(self, first: str, second: str) -> bool:
        """Whether one node lies within the other."""
        return first in self.lineage(second) or second in self.lineage(first)

    @cached_property
    def names(self) -> dict[str, str]:
        """What each node is called. Only nested nodes share a name, so no level repeats one."""
        wanted = self._wanted_names()
        names = {node: wanted[node] for node in self.all_rows}
        holders = defaultdict(list)
        for node in sorted(self.rows, key=self._precedence):
            while not all(self.are_nested(node, other) for other in holders[names[node]]):
                names[node] += "'"
            holders[names[node]].append(node)
        return names

    def _precedence(self, node: str) -> tuple[bool, ...]:
        """Who gets a name that several nodes want, and who answers to it."""
        return node not in self.rows, not self.nodes[node].is_type, node not in self.given

    def _wanted_names(self) -> dict[str, str]:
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
        for node in (self._by_name.get(str(key)), str(key), f"t{key}"):
            if node is not None and node in self.all_rows:
                return node
        names = [self.names[node] for node in self.types]
        raise InputError(f"There is no type {key!r}. The types are {examples(names, 12)}.")

    @property
    def next_type_number(self) -> int:
        """The number for a type that is found later."""
        return 1 + max(int(node[1:]) for node in self.found if node.startswith("t"))


def _letters(rank: int) -> str:
    """From "a" to "z", then "aa", and so on."""
    rounds, letter = divmod(rank, len(ascii_lowercase))
    return (_letters(rounds - 1) if rounds else "") + ascii_lowercase[letter]
