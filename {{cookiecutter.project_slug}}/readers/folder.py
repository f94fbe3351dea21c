"""Images in a folder for each class, with or without train/, val/ and test/ above those."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from readers.data import Data, Info, existing
from readers.holdout import Holdout
from readers.images import SAMPLE, Prepare, check_images, image_files, image_info, load_image
from readers.names import in_order
from readers.questions import Question
from utils.base.errors import require
from utils.records.inputs import is_hidden

log = logging.getLogger(__name__)
SPLIT_NAMES = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
FEWEST_GROUPS = 10  # fewer folders inside the classes are taken for a way of filing
Labelled = list[tuple[Path, str]]


@dataclass
class Images:
    """Reads each file when it is asked for."""

    files: list[Path]
    targets: list[int]
    prepare: Prepare

    @property
    def originals(self) -> list[Path]:
        return self.files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = load_image(self.files[index], self.prepare.info["input_shape"])
        return self.prepare(image[None])[0], self.targets[index]


def read(
    path: str,
    holdout: Holdout,
    fitted: Info | None = None,
    size: int = 32,
    flip: bool = False,
    shift: int = 0,
    group: bool | None = None,
) -> Data:
    require(size > 0, f"data.size={size} must be 1 or more")
    root = existing(path, folder=True)
    folders = _split_folders(root)
    if holdout.whole and folders:
        folders.setdefault("train", next(iter(folders.values())))
    require("train" in folders or not folders, f"{path} has {', '.join(folders)} but no train/")
    parts = {split: _labelled(folder) for split, folder in (folders or {"train": root}).items()}
    check_images([file for items in parts.values() for file, _ in items], [3, size, size])
    pool = parts["train"]
    names = in_order({name for _, name in pool})
    require(
        fitted or len(names) > 1,
        f"{path} has one class, {names[0]}; if the classes are inside it, name it as data.path",
    )
    if holdout.whole:
        pool = list(dict.fromkeys(item for items in parts.values() for item in items))
    files, labels = map(list, zip(*pool, strict=True))
    depth = len(folders.get("train", root).parts) + 1
    owners = [file.parts[depth] for file in files]  # the folder or file just below its class
    if group:
        rows = holdout.split_groups(labels, owners, tuple(parts))
    else:
        rows = holdout.split(labels, tuple(parts), files)
    for split, indices in rows.items():
        parts[split] = [pool[index] for index in indices]
    sample = parts["train"][:: 1 + len(parts["train"]) // SAMPLE]
    info = fitted or image_info((load_image(file, [3, size, size]) for file, _ in sample), names)
    numbers = {name: number for number, name in enumerate(info["classes"])}
    splits = {}
    for split, items in parts.items():
        unknown = sorted({name for _, name in items} - numbers.keys())
        require(not unknown, f"{path} has classes that are not in the training data: {unknown}")
        prepare = Prepare(info, flip, shift) if split == "train" else Prepare(info)
        splits[split] = Images([file for file, _ in items], [numbers[n] for _, n in items], prepare)
    questions = _about_groups(owners, files) if group is None and holdout.cut else []
    return Data(splits["train"], splits["val"], splits["test"], info, questions=questions)


def _about_groups(owners: list[str], files: list[Path]) -> list[Question]:
    folders = {owner: file for owner, file in zip(owners, files, strict=True) if owner != file.name}
    if not FEWEST_GROUPS <= len(folders) < 0.9 * len(files):
        return []
    text = (
        f"The classes have folders inside them, such as {next(iter(folders))!r}. If each holds one "
        "patient, video or scene, a random split would score the model on cases that it has met. "
        "Do the images of such a folder belong together?"
    )
    answers = {"Yes, so keep them in one split": "data.group=true"}
    return [Question(text, answers | {"No, so split at random": "data.group=false"})]


def _subfolders(folder: Path) -> list[Path]:
    inside = sorted(folder.iterdir())
    return [path for path in inside if path.is_dir() and not is_hidden(path.name)]


def _split_folders(root: Path) -> dict[str, Path]:
    """Such as train/ or seg_test/. Only with folders inside, as "train" can be a class too."""
    visible = _subfolders(root)
    folders = {
        split: folder
        for split, names in SPLIT_NAMES.items()
        for folder in reversed(visible)
        if re.search(rf"(^|[\W_])({names})($|[\W_])", folder.name, re.IGNORECASE)
        if _subfolders(folder)
    }
    if folders and (unused := [f.name for f in visible if f not in folders.values()]):
        wanted = "only train, val and test are read, with a folder for each class"
        log.info(f"{root}: leaving out {', '.join(unused)}; {wanted}")
    return folders


def _labelled(folder: Path) -> Labelled:
    names = {file: file.relative_to(folder).parts for file in image_files(folder)}
    # macOS stores accents apart from their letters.
    found = [(f, unicodedata.normalize("NFC", parts[0])) for f, parts in names.items() if parts[1:]]
    require(found, f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}")
    used = {parts[0] for parts in names.values()}
    if empty := [inner.name for inner in _subfolders(folder) if inner.name not in used]:
        log.info(f"{folder}: leaving out {', '.join(empty)}, with no image of a known format")
    return found
