"""The package's folders depend one way, and its modules have no cycle."""

import ast
import graphlib

from harness.server import ROOT

PACKAGE = ROOT / "client/python/src/fanfold"

# A folder may import from those before it. The root's own modules come first.
LAYERS = [
    "",
    "_transport",
    "_memory",
    "_calls",
    "_rounds/compression",
    "_rounds",
    "_api",
    "torch",
    "jax",
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """The package's modules that it imports anywhere, in functions and for type checking too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                names.add(submodule if submodule in MODULES else node.module)
    return names & MODULES.keys()


def layer_of(module):
    if module == "fanfold":  # It exports the API.
        return LAYERS.index("_api")
    return LAYERS.index("/".join(MODULES[module].relative_to(PACKAGE).parts[:-1]))


def test_folders_depend_one_way():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in imports_of(module)
        if layer_of(imported) > layer_of(module)
    ]
    assert upward == []
    assert {layer_of(module) for module in MODULES} == set(range(len(LAYERS)))


def test_modules_have_no_cycle():
    graph = {module: imports_of(module) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("fanfold._api.value") < order.index("fanfold._api.program")
