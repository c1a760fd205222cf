"""The user's changes to the tree. Each makes a new one, and moves no cell to another leaf."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pandas.api.types import is_list_like

from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.merging import as_one_type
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
    wanted = of_types | of_parts
    members: dict[str, list[str]] = defaultdict(list)
    for node in tree.types:
        if tree.names[node] in wanted.values():
            members[tree.names[node]] += [x for x in tree.found_types(node) if x not in wanted]
    for node, name in wanted.items():
        members[name].append(node)
    # The types that are named give up their old names, also if they become parts of another.
    former = {tree.type_of(node) for node in of_types}
    kept = {node: old for node, old in tree.given.items() if node not in former}
    dropped = [node for node in tree.dropped if node not in wanted]
    whole = {name: str(tree.type_of(nodes[0])) for name, nodes in members.items()}
    only_named = {
        node: name
        for name, node in whole.items()
        if set(tree.found_types(node)) == set(members[name])
    }
    edited = replace(tree, given=kept | of_groups | only_named, dropped=dropped)
    for name, nodes in members.items():
        if whole[name] not in only_named:
            edited = as_one_type(edited, nodes, name)
    return _unambiguous(edited, tree)


def merged(tree: Tree, keys: object, name: str | None) -> Tree:
    """With several types as one. They keep their own names beneath it."""
    nodes = [node for node in _found_types(tree, keys) if node not in tree.dropped]
    if len({tree.type_of(node) for node in nodes}) < 2:
        raise InputError(
            f"`merge_types` needs two types or more that are not dropped, not {keys!r}."
        )
    name = None if name is None else _as_name(name, keys)
    return _unambiguous(as_one_type(tree, nodes, name), tree)


def without(tree: Tree, keys: object) -> Tree:
    """With some types dropped. One that was merged with others is parted from them first."""
    nodes = _found_types(tree, keys)
    for node in nodes:
        if not set(tree.found_types(str(tree.type_of(node)))) <= set(nodes):
            tree = as_one_type(tree, [node], tree.given.get(node, tree.nodes[node].label))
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
    return node == f"t{key}" and tree.nodes[node].was_type and not tree.nodes[node].is_type


def _found_types(tree: Tree, keys: object) -> list[str]:
    """All that lie under the nodes of some keys."""
    found = []
    for key in keys if is_list_like(keys) else [keys]:  # type: ignore[attr-defined]
        node = tree.find(key)
        home = tree.type_of(node)
        if home not in (None, node) and not tree.nodes[node].was_type:
            raise InputError(
                f"{key!r} is only a part of the type {tree.names[str(home)]!r}. Make it a type "
                "first, with `split_type`."
            )
        found += tree.found_types(node)
    return list(dict.fromkeys(found))


def _unambiguous(edited: Tree, before: Tree) -> Tree:
    """Refuse an edit by which two groups that are not nested would have one name."""
    new = {name for node, name in edited.given.items() if name != before.given.get(node)}
    for node, name in edited.wanted_names.items():
        if name in new and edited.names[node] != name:
            raise InputError(
                f"{name!r} would name two separate groups of cells. Choose another name, or if "
                "both are types, merge them."
            )
    return edited
