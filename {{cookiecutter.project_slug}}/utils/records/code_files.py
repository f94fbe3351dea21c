"""Which of a project's files are its code, and not data, results or secrets.

Imports are found by reading the source. A sweep's jobs and a resumed run import from the snapshot,
so it must hold a module before anything has imported it.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..base.files import MANIFEST, size_of
from ..base.text import detect_encoding
from .provenance import outer_ignore_files, tracked_paths
from .record import RUN_FILE, SWEEP_FILE

MAX_FILE_BYTES = 1 << 20
MAX_FILES_OF_A_KIND = 100  # with one ending under one top folder; more are data, unless CODE
TOO_LARGE = f"over {MAX_FILE_BYTES >> 20} MiB"
TOO_MANY = f"over {MAX_FILES_OF_A_KIND} such files"
CODE = (".py", ".pyx", ".yaml", ".yml", ".toml", ".sh", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh")
# All in .gitignore syntax. These stay out even if git tracks them.
NOT_CODE = """.git .hg .svn __pycache__ *.pyc .*_cache *.egg-info .ipynb_checkpoints node_modules
    .DS_Store ._* .snapshot.json /.lock *.log *.out *.err /outputs /multirun /wandb /docs"""
SECRETS = """.env .env.* *.env .envrc .netrc _netrc .pypirc .npmrc .git-credentials .ssh .aws .gnupg
    *.pem *.key *.p12 *.pfx *.ppk *.jks id_rsa* id_dsa* id_ecdsa* id_ed25519* kaggle.json
    credentials credentials.* secrets.* .secrets *.secret *_token token.* *_key.txt
    *secret*.json !*.py"""
DATA = """/data/** /datasets/** *.csv *.tsv *.parquet *.arrow *.feather *.jsonl *.xlsx *.npy *.npz
    *.h5 *.hdf5 *.pkl *.pt *.pth *.ckpt *.safetensors *.onnx *.onnx.data *.gguf *.bin *-ubyte *.gz
    *.zip *.tar *.png *.jpg *.jpeg *.bmp *.gif *.tif *.tiff *.webp *.wav *.flac *.mp3 *.mp4 !*.py"""
RESULTS = """/result*/** /out/** /output/** /runs/** /logs/** /checkpoints/** /figures/**
    /plots/** /samples/** /lightning_logs/** /mlruns/** events.out.tfevents.*
    /result*.* /*_results.* /metrics*.json /scores*.* /predictions*.* !*.py !*.sh"""
_not_code = GitIgnoreSpec.from_lines(NOT_CODE.split())
_secrets = GitIgnoreSpec.from_lines(SECRETS.split())
_data = GitIgnoreSpec.from_lines(DATA.split())
_results = GitIgnoreSpec.from_lines(RESULTS.split())
_FOLDER_MARKS = {"pyvenv.cfg", "conda-meta", RUN_FILE, SWEEP_FILE, ".hydra", MANIFEST}
Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # each .gitignore so far, with its folder
configs_read: set[Path] = set()  # by Hydra, so that a run can check that its snapshot has them all


IMPORT = re.compile(r"^[ \t]*(?:from +([\w.]+) +)?import +(\([^()]*\)|.*)", re.MULTILINE)
DOTTED_NAME = re.compile(r"(?<![\w./-])\w[\w-]*(?:[./][\w-]+)+")
NAMED_IN_A_CALL = re.compile(r"""(?:import_module|__import__)\(f?["']([\w.]+)""")


def code_files(root: Path, leave_out: Iterable[Path], skipped: dict[str, str]) -> Iterator[str]:
    """Their names, in order. `skipped` is told of each that a user might miss, with the reason."""
    inputs = {path.resolve() for path in leave_out} - {root}
    prefixes = tuple(f"{p.relative_to(root).as_posix()}/" for p in inputs if p.is_relative_to(root))
    tracked = tracked_paths(root)
    outer = [rule for pair in outer_ignore_files(root) for rule in _read_rules(*pair)]
    if _is_ignored(root / "any.py", False, outer):  # the whole project is, so they do not apply
        outer = []
    names = list(_walk(root, "", outer, tracked, ()))
    counts = Counter(_kind_of(name) for name in names if not name.endswith(CODE))
    for name in names:
        is_input = f"{name}/".startswith(prefixes) and not name.endswith((".py", ".yaml"))
        if counts[_kind_of(name)] > MAX_FILES_OF_A_KIND and not name.startswith("configs/"):
            skipped[_kind_of(name)] = TOO_MANY
        elif may_hold_secrets(name):
            skipped[name] = "may hold secrets"
        elif is_input or (_data.match_file(name.lower()) and not _is_bundled(root / name)):
            skipped[_kind_of(name) if "/" in name else name] = "data"
        elif _results.match_file(name.lower()):
            skipped[_kind_of(name) if "/" in name else name] = "results"
        elif size_of((root / name).resolve()) > MAX_FILE_BYTES:
            skipped[name] = TOO_LARGE
        elif (root / name).exists():  # another run may be setting up its folder here
            yield name


def _kind_of(name: str) -> str:
    """Such as texts/**.txt, or *.txt at the top."""
    folder, slash, _ = name.partition("/")
    return (f"{folder}/**" if slash else "*") + os.path.splitext(name)[1]


def _is_bundled(file: Path) -> bool:
    """Data that belongs to a package's module of the same name, as x.csv.gz does to x.py."""
    module = file.with_name(file.name.partition(".")[0] + ".py")
    return module.exists() and file.with_name("__init__.py").exists()


def all_files(folder: Path, prefix: str = "") -> Iterator[str]:
    """For a folder that holds only code, such as a stored snapshot."""
    return _walk(folder, prefix, [], set(), ())


def may_hold_secrets(name: str) -> bool:
    return _secrets.match_file(name.lower())


def _read_rules(file: Path, folder: Path) -> Rules:
    if not file.is_file():
        return []
    lines = file.read_text(detect_encoding(file), errors="replace").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(lines))]


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):  # the deepest file that has an opinion decides
        name = Path(os.path.relpath(path, folder)).as_posix() + ("/" if is_folder else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _walk(
    folder: Path, prefix: str, rules: Rules, tracked: set[str], above: tuple[Path, ...]
) -> Iterator[str]:
    """File names, in order. Ignored folders are not entered, so their size costs nothing."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):  # a link that loops
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:  # what cannot be listed cannot be imported either
        return
    names = {entry.name for entry in entries}
    if above and names & _FOLDER_MARKS:
        return
    if folder.is_symlink() and above and not any(name.endswith((".py", ".yaml")) for name in names):
        return  # a link to data or to scratch space, not to shared code
    rules = [*rules, *_read_rules(folder / ".gitignore", folder)]
    for entry in entries:
        is_folder = os.path.isdir(entry)
        name = prefix + entry.name + ("/" if is_folder else "")
        ignored = name not in tracked and _is_ignored(Path(entry), is_folder, rules)
        if ignored or _not_code.match_file(name):
            continue
        if is_folder:
            yield from _walk(Path(entry), name, rules, tracked, (*above, real))
        elif os.path.isfile(entry):  # not a dangling link, a pipe or a socket
            yield name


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
