"""What the image readers share: decoding, scaling, augmentation and inputs for predict.py."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from readers.data import Arrays, Data, Info, class_info
from readers.holdout import Holdout
from utils.base.errors import UserError, require
from utils.base.text import with_progress
from utils.records.inputs import visible_files

log = logging.getLogger(__name__)
SUFFIX = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|avif|heic|p[pg]m)", re.IGNORECASE)
SAMPLE = 2000  # training images that the statistics are fitted to
PREPARED_AT_ONCE = 1 << 26  # pixels; a larger split stays bytes, and is prepared batch by batch
MAX_PIXELS = 64_000_000  # to be decoded; a large JPEG is decoded at up to an eighth of its size
DAMAGE = (Exception,)  # it shows up as nearly any kind of error
ORIENTATION = 0x0112  # the EXIF tag
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if SUFFIX.fullmatch(path.suffix)]


def load_image(path: Path, shape: list[int]) -> Tensor:
    """As a viewer would show it: upright, on white. Returns bytes [channels, height, width]."""
    from PIL import Image, PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20  # an editor's notes may pass the usual megabyte
    channels, height, width = shape
    try:
        with _without_remarks(), Image.open(path) as file:
            file.draft(None, (2 * max(shape), 2 * max(shape)))  # decodes a large JPEG quickly
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"its {file.width} x {file.height} pixels are too many; shrink it")
            image = _upright(file)
            if white_level := {"I": 65535, "F": 1}.get(image.mode[0]):  # convert() would clip
                shares = np.asarray(image) / white_level
                if not 0 <= shares.min() <= shares.max() <= 1:
                    raise ValueError(f"its values are not between 0 and {white_level}")
                image = Image.fromarray((255 * shares).round().astype("u1"))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
            image = image.resize((width, height), Image.Resampling.BILINEAR)
    except DAMAGE as error:
        raise UserError(f"cannot read the image {path} ({error}); replace or remove it") from error
    return torch.from_numpy(np.array(image)).reshape(height, width, channels).permute(2, 0, 1)


@contextmanager
def _without_remarks() -> Iterator[None]:
    """Pillow warns of odd metadata, which is not used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
        yield


def _upright(image: Any) -> Any:
    """Pillow's exif_transpose also writes the metadata back, which fails on any odd entry."""
    from PIL import Image

    image.load()  # which turns a TIFF by itself, and clears its tag
    with suppress(*DAMAGE):
        return image.transpose(Image.Transpose[TURNS[int(image.getexif()[ORIENTATION])]])
    return image


def check_images(files: list[Path], shape: list[int]) -> None:
    """Name every unreadable one now, and not one an attempt in the middle of training."""
    problems = []
    for file in with_progress(files, "checking the images"):
        try:
            if not _looks_whole(file):
                load_image(file, shape)
        except UserError as error:
            problems.append(f"  {file} ({error.__cause__})")
    heading = f"cannot read {len(problems):,} image(s); replace or remove them:"
    require(not problems, "\n".join([heading, *problems]))


def _looks_whole(path: Path) -> bool:
    """Without decoding: a JPEG by its header and its end mark, and a PNG by its checksums."""
    from PIL import Image

    with suppress(*DAMAGE), _without_remarks(), path.open("rb") as file:
        image = Image.open(file)
        if image.width * image.height > MAX_PIXELS or image.format not in ("JPEG", "PNG"):
            return False
        image.verify()
        file.seek(-2, 2)
        return image.format == "PNG" or file.read() == b"\xff\xd9"
    return False


def image_info(sample: Iterable[Tensor], classes: list[str]) -> Info:
    moments = []
    brightest = 0
    for image in sample:
        pixels = image.numpy().reshape(len(image), -1).astype(np.float64)
        moments.append((pixels.mean(1), (pixels**2).mean(1)))
        brightest = max(brightest, pixels.max())
    mean, square = np.mean(moments, axis=0)
    if (square - mean**2).max() < 1 or brightest <= 16:  # as 12-bit data in a 16-bit file is
        log.warning("at 8 bits the images are all but blank; stretch them to their format's range")
    return {
        "input_kind": "image",
        "input_shape": list(image.shape),
        "pixel_mean": mean.tolist(),
        "pixel_std": np.sqrt((square - mean**2).clip(100)).tolist(),  # a flat channel is just noise
        "read_inputs": "readers.images.read_inputs",
        **class_info(classes),
    }


@dataclass
class Prepare:
    """A batch of byte images to standardised floats, mirrored and moved at random."""

    info: Info
    flip: bool = False
    shift: int = 0

    def __post_init__(self) -> None:
        require(self.shift >= 0, f"data.shift={self.shift} must be 0 or more")
        self.scale = 1 / torch.tensor(self.info["pixel_std"]).reshape(-1, 1, 1)
        self.offset = -torch.tensor(self.info["pixel_mean"]).reshape(-1, 1, 1) * self.scale

    def __call__(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        images = (images * self.scale).add_(self.offset)
        if self.flip:
            images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
        if self.shift:
            padded = functional.pad(images, [self.shift] * 4, mode="replicate")
            top, left = torch.randint(2 * self.shift + 1, (2, count))
            images = padded.unfold(2, height, 1).unfold(3, width, 1)[range(count), :, top, left]
        return images


def from_arrays(
    parts: dict[str, tuple[Any, Any]],
    holdout: Holdout,
    fitted: Info | None,
    flip: bool = False,
    shift: int = 0,
) -> Data:
    """`parts` has (byte images, label numbers) for "train", and for any split that is given."""
    images, labels = parts["train"]
    numbers = np.unique(np.concatenate([part[1] for part in parts.values()]))
    classes = fitted["classes"] if fitted else [str(number) for number in numbers]
    unknown = [str(number) for number in numbers if str(number) not in classes]
    require(not unknown, f"the run was not trained on the labels {', '.join(unknown)}")
    for name, indices in holdout.split(labels, tuple(parts), images).items():
        parts[name] = images[indices], labels[indices]
    sample = parts["train"][0][:: 1 + len(parts["train"][0]) // SAMPLE]
    info = fitted or image_info(torch.tensor(sample), classes)
    splits = {}
    for name, (images, labels) in parts.items():
        shape = list(images.shape[1:])
        wanted = info["input_shape"]
        require(shape == wanted, f"the {name} images have the shape {shape}, not {wanted}")
        augment = name == "train" and (flip or shift > 0)
        prepare = Prepare(info, flip, shift) if name == "train" else Prepare(info)
        targets = torch.tensor(np.searchsorted([int(name) for name in classes], labels))
        pixels = torch.from_numpy(images) if images.flags.writeable else torch.tensor(images)
        if augment or images.size > PREPARED_AT_ONCE:
            splits[name] = Arrays(pixels, targets, prepare, augment)
        else:
            splits[name] = Arrays(prepare(pixels), targets, originals=pixels)
    return Data(splits["train"], splits["val"], splits["test"], info)


def read_inputs(source: str, info: Info) -> Iterator[tuple[dict[str, object], Tensor | None]]:
    """One image, or every image under a folder. There, one that is unreadable has no tensor."""
    path = Path(source)
    require(path.exists(), f"{source} does not exist")
    files = image_files(path) if path.is_dir() else [path]
    prepare = Prepare(info)
    require(files, f"there are no images in {source}")
    for file in with_progress(files, "reading the images"):
        try:
            yield {"file": str(file)}, prepare(load_image(file, info["input_shape"])[None])[0]
        except UserError as error:
            if file == path:
                raise
            yield {"file": str(file), "problem": f"unreadable: {error.__cause__}"}, None
