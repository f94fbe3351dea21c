"""Whatever `run.save_image` is given, as one PNG."""

import io
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import require

SHORTEST_SIDE = 32  # smaller images are enlarged, pixel by pixel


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
