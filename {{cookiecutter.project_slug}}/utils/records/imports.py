"""Which of the project's modules a text names, found without running it.

A sweep's jobs and a resumed run import from the snapshot, so it must hold a module before anything
has imported it.
"""

import os
import re
from pathlib import Path

IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^()]*\)|.*)", re.MULTILINE)
DOTTED_NAME = re.compile(r"(?<![\w./-])\w[\w-]*(?:[./][\w-]+)+")
NAMED_IN_A_CALL = re.compile(r"""(?:import_module|__import__)\(f?["']([\w.]+)""")


def modules_named_in(root: Path, name: str, text: str) -> list[str]:
    """`name` is that of the text's file. A config or a command line names them as `pkg.Model`."""
    modules = _imported(text) if name.endswith(".py") else DOTTED_NAME.findall(text)
    found: list[str] = []
    for module in dict.fromkeys(modules):
        parts = re.split(r"[./]", module.lstrip("."))
        dots = len(module) - len(module.lstrip("."))
        folders = Path(name).parents
        for folder in folders[dots - 1 : dots] if dots else {Path(name).parent, Path()}:
            found += _files_on_the_way(root, folder, parts)
    return found


def _imported(text: str) -> list[str]:
    modules = NAMED_IN_A_CALL.findall(text)
    for package, names in IMPORT.findall(text):
        prefix = f"{package}." if package.strip(".") else package
        for name in re.sub(r"#.*|[()]", "", names).split(","):
            modules += [prefix + word for word in name.split()[:1]]
    return modules


def _files_on_the_way(root: Path, folder: Path, parts: list[str]) -> list[str]:
    """Importing a.b runs a/__init__.py too. An unfinished `a.` may mean any module in a/."""
    files = []
    for part in parts:
        if not part:
            files += [folder / file.name for file in sorted((root / folder).glob("*.py"))]
            break
        files += [folder / f"{part}.py", folder / part / "__init__.py"]
        folder /= part
        if not os.path.isdir(root / folder):
            break
    return [file.as_posix() for file in files if os.path.isfile(root / file)]
