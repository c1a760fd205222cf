"""The user's changes to the tree. Each makes a new one, and moves no cell to another leaf."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pandas.api.types import is_list_like

from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.tree import Tree


def renamed(tree: Tree, names: Mapping[Any, str]) -> Tree:
    """With other names for some nodes. Types that end up with one name become one."""
    of_groups: dict[str, str] = {}
    of_types: dict[str, str] = {}
    of_parts: dict[str, str] = {}
    for key, name in dict(names).items():
        node = tree.find(key)
        name = _as_name(name, key)
        if tree.nodes[node].is_type:
            of_types |= dict.fromkeys(tree.found_types(node), name)
        elif _is_joined_type(tree, node, key):
            of_parts[node] = name
        else:
            of_groups[node] = name
    edited = replace(tree, given=tree.given | of_groups)
    wanted = of_types | of_parts
    members = defaultdict(list)
    for node in tree.types:
        if tree.names[node] in wanted.values():
            members[tree.names[node]] += [x for x in tree.found_types(node) if x not in wanted]
    for node, name in wanted.items():
        members[name].append(node)
    for name, nodes in members.items():
        former = {node for node in nodes if tree.nodes[node].is_type}
        given = {node: old for node, old in edited.given.items() if node not in former}
        edited = _as_one_type(replace(edited, given=given), nodes, name)
    edited = replace(edited, dropped=[node for node in tree.dropped if node not in wanted])
    return _unambiguous(edited, tree)


def merged(tree: Tree, keys: object, name: str | None) -> Tree:
    """With several types as one. They keep their own names beneath it."""
    nodes = [node for node in _found_types(tree, keys) if node not in tree.dropped]
    if len({tree.type_of(node) for node in nodes}) < 2:
        raise InputError(
            f"`merge_types` needs two types or more that are not dropped, not {keys!r}."
        )
    whole = [node for node in tree.types if set(tree.found_types(node)) <= set(nodes)]
    if name is None:
        name = tree.names[whole[0]] if whole else tree.names[nodes[0]]
    name = _as_name(name, keys)
    if any(tree.names[node] == name for node in tree.types if node not in whole):
        raise InputError(f"Another type is called {name!r}. Merge it too, or choose another name.")
    return _unambiguous(_as_one_type(tree, nodes, name), tree)


def without(tree: Tree, keys: object) -> Tree:
    """With some types dropped. One that was joined to others is parted from them first."""
    nodes = _found_types(tree, keys)
    for node in nodes:
        if not set(tree.joins.get(tree.type_of(node) or "", [])) <= set(nodes):
            tree = _as_one_type(tree, [node], tree.given.get(node, tree.found[node].label))
    tree = replace(tree, dropped=list(dict.fromkeys(tree.dropped + nodes)))
    if not tree.rows:
        raise InputError("At least one type must be left.")
    return tree


def _as_name(name: object, key: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"The new name of type {key!r} must be text, not {name!r}.")
    return str(name)


def _is_joined_type(tree: Tree, node: str, key: object) -> bool:
    """Whether `key` is the first number of a type that is now a part of another."""
    return node == f"t{key}" and tree.found[node].is_type and not tree.nodes[node].is_type


def _found_types(tree: Tree, keys: object) -> list[str]:
    """All that lie under the nodes of some keys."""
    found = []
    for key in keys if is_list_like(keys) else [keys]:  # type: ignore[attr-defined]
        node = tree.find(key)
        home = tree.type_of(node)
        if home not in (None, node) and not tree.found.get(node, tree.nodes[node]).is_type:
            raise InputError(
                f"{key!r} is only a part of the type {tree.names[str(home)]!r}. Make it a type "
                "first, with `split_type`."
            )
        found += tree.found_types(node)
    return list(dict.fromkeys(found))


def _as_one_type(tree: Tree, nodes: list[str], name: str) -> Tree:
    """Some of the found types leave any others that they were joined to, and form one."""
    nodes = sorted(nodes, key=tree.all_rows.__getitem__)
    for join, members in tree.joins.items():
        if members == nodes:
            return replace(tree, given=tree.given | {join: name})
    edited, emptied = _parted(tree, nodes)
    node = nodes[0]
    if len(nodes) > 1:
        node = emptied[0] if emptied else f"n{tree.n_ids}"
        edited = replace(edited, joins=edited.joins | {node: nodes}, n_ids=tree.n_ids + 1)
    return replace(edited, given=edited.given | {node: name})


def _parted(tree: Tree, nodes: list[str]) -> tuple[Tree, list[str]]:
    """The tree in which no join has these types, and the joins that had no others."""
    joins = dict(tree.joins)
    given = dict(tree.given)
    emptied = []
    for join, members in tree.joins.items():
        rest = [member for member in members if member not in nodes]
        if rest == members:
            continue
        del joins[join]
        given = {node: name for node, name in given.items() if node.partition("_")[0] != join}
        if len(rest) > 1:
            joins[join] = rest
        if rest:
            given[join if len(rest) > 1 else rest[0]] = tree.given.get(join, tree.nodes[join].label)
        else:
            emptied.append(join)
    return replace(tree, joins=joins, given=given), emptied


def _unambiguous(edited: Tree, before: Tree) -> Tree:
    """Refuse an edit by which two groups that are not nested would have one name."""
    new = {name for node, name in edited.given.items() if name != before.given.get(node)}
    for node, name in edited.given.items():
        if name in new and edited.names.get(node, name) != name:
            raise InputError(
                f"{name!r} would name two separate groups of cells. Only types can be joined by "
                "a name, so choose another for one of them."
            )
    return edited
