"""Finding the private names of other packages that swinmesh's source uses."""

import ast

import torch

# Public in all but spelling, or Python's own.
STANDARD = {"._asdict", "._fields", "._make", "._replace", "os._exit", "atexit._run_exitfuncs"}
STANDARD |= {"sys._current_frames"}


def _is_private(name):
    return name.startswith("_") and not name.endswith("_" * 2) and name != "_"


def _imports(tree):
    """Each imported name, and the dotted path that it stands for."""
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            paths |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                paths[alias.asname or top] = alias.name if alias.asname else top
    return paths


def _defined(tree):
    """The functions, fields and attributes of `self` that a file defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            names |= {node.attr} if isinstance(node.ctx, ast.Store) else set()
    return names


def _chains(tree):
    """The longest dotted names, as lists. One that starts with an expression starts with ""."""
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name) and node not in inner:
            chain = []
            while isinstance(node, ast.Attribute):
                chain, node = [node.attr, *chain], node.value
            yield [node.id if isinstance(node, ast.Name) else "", *chain]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names = [arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)]
            yield ["", *map(str, names)]


def used(sources):
    """Full paths where a name comes from an import, and ".name" for an attribute of an object."""
    trees = [ast.parse(source) for source in sources]
    weight = torch.zeros(1, requires_grad=True)
    of_torch = {*dir(torch.nn.Module()), *dir(weight), *dir(torch.optim.SGD([weight]))}
    ours = set().union(*map(_defined, trees)) - of_torch
    found = set()
    for tree in trees:
        imports, in_file = _imports(tree), _defined(tree)
        for root, *attributes in _chains(tree):
            if root in imports:
                path = [*imports[root].split("."), *attributes]
                if path[0] != "swinmesh" and any(map(_is_private, path)):
                    found.add(".".join(path))
                continue
            if root == "self" and attributes and attributes[0] in in_file:
                attributes = attributes[1:]
            found |= {f".{name}" for name in attributes if _is_private(name) and name not in ours}
    return found - STANDARD
