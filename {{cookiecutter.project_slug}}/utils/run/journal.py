"""What a run writes down as it goes: rows, images and text, to its folder and its tracker."""

import io
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from ..base.errors import require
from ..base.files import atomic_open, writing
from ..records.live_folder import RunFolder
from ..records.metrics_file import History
from ..records.record import Row
from ..training import distributed
from ..training.build import build
from ..training.trackers import Guarded

SHORTEST_SIDE = 32  # smaller images are enlarged, pixel by pixel


class Journal:
    """Changes nothing in the folder until it is opened, by the attempt's first step or entry."""

    def __init__(self, cfg: DictConfig, folder: RunFolder) -> None:
        self._cfg = cfg
        self._folder = folder
        self._is_main = distributed.is_main_process()
        self.history = History(folder.path / "metrics.jsonl" if self._is_main else None)
        self.is_open = False
        self._tracker = Guarded()

    def open(self) -> None:
        """Make the attempt the run's own, and drop what was written after its checkpoint."""
        if self.is_open:
            return
        self.is_open = True
        start = self._folder.attempt["start_step"]
        self._folder.adopt()
        self.history.rewind()
        if not self._is_main:
            return
        for file in (self._folder.path / "media").glob("*"):
            step = re.search(r"_(\d{8,})\.(png|txt)(\.tmp)?$", file.name)
            if step and (int(step[1]) > start or not start or step[3]):
                with writing(file):
                    file.unlink()
        if self._cfg.get("tracker"):
            known = {"folder": self._folder.path, "run_id": self._folder.data["id"]}
            known |= {"start_step": start, "settings": self._folder.config}
            self._tracker = Guarded(partial(build, self._cfg, "tracker", **known))

    def add_row(self, row: Row) -> None:
        self.open()
        self.history.append(row)
        self._tracker.log(row)

    def add_file(self, name: str, step: int, suffix: str, content: bytes) -> None:
        self.open()
        if self._is_main:
            safe = re.sub(r"[^\w -]", lambda match: f"%{ord(match[0]):02X}", name)
            path = Path(self._folder.path, "media", f"{safe}_{step:08d}{suffix}")
            with atomic_open(path) as file:
                file.write(content)
            self._tracker.log_file(step, name, path)

    def close(self, succeeded: bool, was_stopped: bool = False) -> None:
        self._tracker.close(succeeded, was_stopped)


def as_png(images: Any) -> bytes:
    """One image, or a batch or list of them as a grid. Channels may come first or last."""
    from PIL import Image

    pixels = _as_bytes(_as_batch(images))
    zoom = math.ceil(SHORTEST_SIDE / min(pixels.shape[1:3]))
    pixels = pixels.repeat(zoom, axis=1).repeat(zoom, axis=2)
    count, height, width, channels = pixels.shape
    columns = math.ceil(math.sqrt(count))
    gap = 2
    size = (-(-count // columns) * (height + gap) - gap, columns * (width + gap) - gap, channels)
    grid = np.full(size, 128, np.uint8)
    for number, image in enumerate(pixels):
        top = number // columns * (height + gap)
        left = number % columns * (width + gap)
        grid[top : top + height, left : left + width] = image
    file = io.BytesIO()
    Image.fromarray(grid[..., 0] if channels == 1 else grid).save(file, "png")
    return file.getvalue()


def _as_array(image: Any) -> np.ndarray:
    if isinstance(image, list | tuple):
        return np.array([_as_array(part) for part in image])
    if isinstance(image, Tensor):
        return (image if image.dtype == torch.uint8 else image.float()).numpy(force=True)
    return np.asarray(image)


def _as_batch(images: Any) -> np.ndarray:
    """[images, height, width, channels]"""
    array = _as_array(images)
    wanted = "[H, W], [C, H, W], [N, H, W] or [N, C, H, W], with 1, 3 or 4 channels"
    problem = f"run.save_image needs {wanted}, not {list(array.shape)}"
    require(2 <= array.ndim <= 4 and array.size, problem)
    is_listed = isinstance(images, list | tuple)
    has_channels = array.shape[-1] in (1, 3, 4) or (array.shape[0] in (1, 3) and not is_listed)
    if array.ndim == 2 or (array.ndim == 3 and not has_channels):
        return array.reshape(-1, *array.shape[-2:], 1)
    array = array.reshape(-1, *array.shape[-3:])
    array = np.moveaxis(array, 1, 3) if array.shape[1] in (1, 3, 4) else array
    require(array.shape[3] in (1, 3, 4), problem)
    return array


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """Black to white is 0 to 1, or -1 to 1 if that is needed, or else the lowest to the highest."""
    if array.dtype == np.uint8:
        return array
    array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    low = array.min()
    high = array.max()
    if low >= -1 and high <= 1:
        low = -1 if low < 0 else 0
        high = 1
    return ((array - low) / ((high - low) or 1) * 255).round().astype(np.uint8)
