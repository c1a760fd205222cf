"""Makes one type of several, and parts them again. What lies under them stays as it is."""

from collections import Counter
from dataclasses import replace

from scvi_cplmix._taxonomy import levels
from scvi_cplmix._taxonomy.growth import Growth
from scvi_cplmix._taxonomy.tree import Tree


def as_one_type(tree: Tree, found: list[str], name: str | None) -> Tree:
    """Some `found` types leave any others that they were merged with, and form one.

    Without a `name` it keeps that of the node that holds just these types, or of the first.
    """
    for node in found:
        while not set(tree.found_types(str(tree.type_of(node)))) <= set(found):
            tree = _parted(tree, node, found)
    members = _members(tree, found)
    first = min({str(tree.type_of(node)) for node in found}, key=tree.all_rows.__getitem__)
    growth = Growth(tree)
    top = members[0]
    if len(members) > 1:
        for member in members:
            growth.update(member, home=tree.nodes[member].parent)
        joins = growth.link(members, levels.linkage(tree, members))
        for join in joins:
            growth.update(join, is_join=True)
        top = joins[-1]
        growth.update(top, parent=tree.nodes[members[0]].parent)
    for node in found:
        growth.update(str(tree.type_of(node)), is_type=False)
    growth.update(top, is_type=True, colour=tree.nodes[first].colour)
    given = tree.given | {top: name or tree.given.get(top, tree.names[first])}
    return replace(growth.result(), given=given)


def _members(tree: Tree, found: list[str]) -> list[str]:
    """The fewest nodes that hold just these types, in the order of the types."""
    rows = {row for node in found for row in tree.all_rows[node]}
    members = []
    for node in found:
        lineage = tree.lineage(tree.type_of(node))
        within = [above for above in lineage if rows.issuperset(tree.all_rows[above])]
        members.append(max(within, key=lambda above: len(tree.all_rows[above])))
    return sorted(set(members), key=tree.all_rows.__getitem__)


def _parted(tree: Tree, node: str, leaving: list[str]) -> Tree:
    """Some types leave the one that holds `node`. The rest keep its name."""
    whole = str(tree.type_of(node))
    name = tree.wanted_names[whole]
    rest = [found for found in tree.found_types(whole) if found not in leaving]
    dropped = tree.dropped
    tree = replace(tree, dropped=[], given={x: old for x, old in tree.given.items() if x != whole})
    mixed = [whole]
    while mixed:
        children = tree.children[mixed[-1]]
        tree = _opened(tree, mixed.pop())
        mixed += [x for x in children if len({k in rest for k in tree.found_types(x)}) > 1]
    return replace(as_one_type(tree, rest, name), dropped=dropped)


def _opened(tree: Tree, whole: str) -> Tree:
    """The children of a type become types. Each goes back where it hung, if there is room."""
    growth = Growth(tree)
    growth.update(whole, is_type=False)
    n_children = Counter(node.parent for node in tree.nodes.values())
    for child in tree.children[whole]:
        first = tree.found_types(child)[0]
        growth.update(child, is_type=True, colour=tree.nodes[first].colour)
        home = tree.nodes[child].home
        if home in tree.nodes and n_children[home] < 2 and tree.type_of(home) is None:
            growth.update(child, parent=home, home=None)
            n_children[home] += 1
    return _without_idle_joins(growth.result())


def _without_idle_joins(tree: Tree) -> Tree:
    """A join above the types goes once it has fewer than two children."""
    for join, node in tree.nodes.items():
        if node.is_join and tree.type_of(join) is None:
            children = [child for child, below in tree.nodes.items() if below.parent == join]
            if len(children) < 2 and join not in tree.given:
                nodes = {x: value for x, value in tree.nodes.items() if x != join}
                nodes |= {x: replace(nodes[x], parent=node.parent) for x in children}
                return _without_idle_joins(replace(tree, nodes=nodes))
    return tree
