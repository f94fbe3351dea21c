"""Fits the project to its answers and its starter, drops stray files, and says what to do next."""

import hashlib
import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

# tojson escapes every apostrophe, so no answer can end this string.
ANSWERS = json.loads(r'''{{ cookiecutter | tojson }}''')  # fmt: skip
# cookiecutter ignores .gitignore, and copies whatever running the template in place left there.
STRAYS = """outputs multirun wandb build .venv .env uv.lock *.egg-info **/.*_cache **/__pycache__
    **/.hypothesis **/.DS_Store **/*.pyc"""
STARTER = ANSWERS["starter"]
VERSION = 2  # the newest in CHANGELOG.md
BESIDE_THE_MACHINERY = ["runs.py", "eval.py", "predict.py", "tests/test_resume.py"]
# What only some kinds of work need. The `full` starter keeps all of it.
PARTS = {
    "tables": """readers/table*.py configs/data/table.yaml tasks/regress.py
        configs/task/regress.yaml""",
    "images": """readers/digits* readers/folder.py readers/idx.py readers/images.py models/cnn.py
        configs/data/digits.yaml configs/data/folder.yaml configs/data/idx.yaml
        configs/model/cnn.yaml configs/experiment/fashion_mnist.yaml""",
    "language": """readers/text.py readers/tokens.py readers/jsonl.py readers/windows.py
        readers/chats.py readers/json_file.py
        models/gpt.py models/lora.py tasks/language.py configs/data/text.yaml
        configs/data/tokens.yaml configs/data/jsonl.yaml configs/model/gpt.yaml
        configs/model/lora.yaml configs/task/language.yaml configs/experiment/shakespeare.yaml
        configs/experiment/finetune_lm.yaml""",
    "tables images": """models/mlp.py configs/model/mlp.yaml tasks/classify.py
        configs/task/classify.yaml readers/orders.py configs/order docs/recipes.md""",
    "tables images language": """configs/* models readers tasks parts.py eval.py predict.py
        slurm.sbatch docs/data.md docs/training.md docs/using-a-run.md""",
    "": "examples",
}
# For each starter, what to write in the place of some text in its configs.
DEFAULTS = {
    "tables": {
        "train.yaml": {"data: digits": "data: table"},
        "data/table.yaml": {"path: ???": "path: sample.csv", "target: ???": "target: sold"},
    },
    "images": {"train.yaml": {"model: mlp": "model: cnn"}},
    "language": {
        "train.yaml": {
            "data: digits": "data: text",
            "model: mlp": "model: gpt",
            "task: classify": "task: language",
            "  - order: null # in place of the shuffle, such as weighted\n": "",
            "epochs: 20": "epochs: 2",
            "batch_size: 64": "batch_size: 16",
        },
        "data/text.yaml": {"path: ???": "path: sample.txt"},
    },
}
ONLY = re.compile(r" *(?:<!--|#) only: ([a-z ]+?)(?: -->)?$")  # marks a line, or a page's section


def toml_string(text: str) -> str:
    """On one line, as package metadata must be. Jinja's tojson would split emoji in two."""
    return json.dumps(" ".join(text.split()), ensure_ascii=False).replace("\x7f", "\\u007f")


def fill_pyproject() -> None:
    file = Path("pyproject.toml")
    author = toml_string(ANSWERS["author"])
    filled = {'description = ""': f"description = {toml_string(ANSWERS['description'])}"}
    if author != '""':
        filled["authors = []"] = "authors = [{ name = " + author + " }]"
    lines = [filled.get(line, line) for line in file.read_text("utf-8").splitlines()]
    file.write_bytes("\n".join([*lines, ""]).encode())


def remove(patterns: str) -> None:
    """The folder was empty before, so nothing in it is the user's."""
    for pattern in patterns.split():
        for path in list(Path().glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def write(name: str | Path, text: str) -> None:
    Path(name).write_bytes(text.encode())


def keep_what_applies(file: Path) -> None:
    """A mark on a line of its own covers the section under the heading above it."""
    kept: list[str] = []
    dropped = ""  # the # signs of the section that is being left out
    is_code = False
    for line in file.read_text("utf-8").splitlines():
        is_code ^= line.startswith("```")
        heading = None if is_code else re.match(r"(#+) ", line)
        if heading and len(heading[1]) <= len(dropped):
            dropped = ""
        mark = ONLY.search(line)
        if dropped:
            continue
        if mark is None:
            kept.append(line)
        elif mark.start() and STARTER in mark[1].split():
            kept.append(line[: mark.start()])
        elif not mark.start() and STARTER not in mark[1].split():
            dropped = kept.pop().partition(" ")[0]
    write(file, "\n".join(kept).rstrip() + "\n")


def unlink_what_is_gone(page: Path) -> None:
    def link(match: re.Match[str]) -> str:
        target = page.with_name(match[2] or page.name)
        text = target.read_text("utf-8") if target.exists() else ""
        titles = (re.sub(r"[^\w -]", "", t).lower() for t in re.findall(r"^#+ (.*)", text, re.M))
        is_there = text and match[3] in ["", *(title.replace(" ", "-") for title in titles)]
        return match[0] if is_there else match[1]

    write(page, re.sub(r"\[([^][]+)\]\(([\w-]+\.md)?#?([\w-]*)\)", link, page.read_text("utf-8")))


def made_up_table() -> str:
    draw = random.Random(0)
    lines = ["area,rooms,town,price,sold"]
    for _ in range(600):
        area = draw.randint(30, 160)
        town = draw.choice(["north", "centre", "coast"])
        worth = area * {"north": 2000, "centre": 4000, "coast": 3000}[town]
        price = round(worth * draw.uniform(0.6, 1.4))
        sold = "yes" if price < worth * draw.gauss(1, 0.05) else "no"
        lines.append(f"{area},{1 + area // 35},{town},{price},{sold}")
    return "\n".join(lines) + "\n"


def fit_to_the_starter() -> None:
    for starters, patterns in PARTS.items():
        if STARTER not in ["full", *starters.split()]:
            remove(patterns)
    if STARTER == "minimal":
        shutil.move("starters/minimal.py", "train.py")
        shutil.move("starters/minimal.yaml", "configs/train.yaml")
    else:  # the user's own copies, to edit
        shutil.copytree("utils/configs", "configs", dirs_exist_ok=True)
    remove("starters")
    for name, changes in DEFAULTS.get(STARTER, {}).items():
        text = Path("configs", name).read_text("utf-8")
        for old, new in changes.items():
            text = text.replace(old, new)
        write(Path("configs", name), text)
    pages = sorted(Path("docs").glob("*.md"))
    for file in [Path("pyproject.toml"), *pages]:
        keep_what_applies(file)
    for page in pages:
        unlink_what_is_gone(page)
    if STARTER == "tables":
        write("sample.csv", made_up_table())
    if STARTER == "language":
        write("sample.txt", "\n".join(page.read_text("utf-8") for page in pages))


def template_origin() -> str | None:
    """Every run's snapshot holds this, so it must have no password or token in it."""
    origin = ANSWERS.get("_template", "")
    if re.match(r"[\w+]{2,}:|[\w.-]+@", origin):
        return re.sub(r"(https?://)[^/]*@", r"\1", origin).partition("?")[0]
    folder = Path(os.environ.get("PWD", ""), origin).resolve()  # where the command was given
    return str(folder) if (folder / "cookiecutter.json").exists() else None


def write_template_record() -> None:
    """So that `runs.py update` can tell which files are the template's, and which are edited."""
    files = {}
    for file in [*Path("utils").rglob("*"), *map(Path, BESIDE_THE_MACHINERY)]:
        if file.is_file():
            data = file.read_bytes()
            text = data.replace(b"\r\n", b"\n")
            blob = hashlib.sha1(b"blob %d\0%b" % (len(text), text), usedforsecurity=False)
            files[file.as_posix()] = [[hashlib.sha256(data).hexdigest()[:12], blob.hexdigest()]]
    record = {"origin": template_origin(), "version": VERSION, "files": files}
    write("utils/records/_template.json", json.dumps(record, indent=1, sort_keys=True) + "\n")


fill_pyproject()
remove(STRAYS)
fit_to_the_starter()
write_template_record()
folder = f'"{os.getcwd()}"' if os.name == "nt" else shlex.quote(os.getcwd())
print(f"\nNext:\n  cd {folder}\n  pip install -e .\n  python train.py    # or: uv run train.py")
