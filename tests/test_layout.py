"""The machinery is one folder, whose imports run one way and which knows nothing of the project."""

import ast
import graphlib
import importlib.util

from helpers import TEMPLATE

FILES = {
    ".".join(file.relative_to(TEMPLATE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (TEMPLATE / "utils").rglob("*.py")
}
# Each may import only those after it. All the others come last.
LAYERS = [
    "commands|decorator",
    "job|current",
    "callbacks|attempts",
    "launch",
    "run",
    "state",
    "records",
]


def imports_of(module):
    """All that it can import as it runs, late ones too, down to the module of each name."""
    file, found = FILES[module], set()
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    waiting = [ast.parse(file.read_text())]
    for node in waiting:
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        waiting += node.orelse if is_for_types else ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {
                f"{base}.{a.name}" if f"{base}.{a.name}" in FILES else base for a in node.names
            }
    return found


def layer(module):
    part = [*module.split("."), ""][1]
    return next((n for n, names in enumerate(LAYERS) if part in names.split("|")), len(LAYERS))


def test_imports_run_one_way():
    assert "utils.job" in imports_of("utils.decorator")  # a late one, by `from . import`
    pairs = [(module, other) for module in FILES for other in imports_of(module) if other in FILES]
    assert [pair for pair in pairs if layer(pair[1]) < layer(pair[0])] == []


def test_there_is_no_circle():
    graph = {module: imports_of(module) & FILES.keys() for module in FILES}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(FILES)


def test_it_imports_nothing_of_the_project_and_not_even_itself_by_name():
    """After `runs.py install` it has another name, in a repository that has none of these."""
    project = {path.stem for path in TEMPLATE.iterdir()}
    absolute = set()
    for module, file in FILES.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                absolute |= {(module, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                absolute.add((module, node.module))
    assert {"utils", "parts"} <= project and ("utils.meters", "torch") in absolute
    assert [pair for pair in absolute if pair[1].partition(".")[0] in project] == []
