"""Run in a project: prints its public names and signatures, as JSON.

With a release's output as its argument, it describes those same names as they are here.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path


def defined_here():
    """Functions, classes and methods, and every name that one module takes from another."""
    files = [f for f in Path().rglob("*.py") if f.parts[0] not in ("tests", "examples", "outputs")]
    modules = {".".join(f.with_suffix("").parts).removesuffix(".__init__"): f for f in files}
    modules.pop(Path(__file__).stem, None)
    for module, file in modules.items():
        tree = ast.parse(file.read_text())
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield f"{module}:{node.name}"
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef):
                    yield f"{module}:{node.name}.{member.name}"
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module in modules:
                names = (a.name for a in node.names if f"{node.module}.{a.name}" not in modules)
                yield from (f"{node.module}:{name}" for name in names)


def describe(name):
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
    try:
        parameters = inspect.signature(found).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[p.name, p.kind.name, default_of(p)] for p in parameters]


def default_of(parameter):
    """As text, without the addresses and folders that differ from one project to the next."""
    text = re.sub(r" at 0x\w+", "", repr(parameter.default)).replace(str(Path.cwd()), "")
    return None if parameter.default is parameter.empty else text


if sys.argv[1:]:
    names = json.loads(Path(sys.argv[1]).read_text())
else:
    names = [name for name in defined_here() if ":_" not in name and "._" not in name]
print(json.dumps({name: describe(name) for name in names}))
