"""The bundled handwritten digits: 1,797 images of 8 x 8.

By E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository, under CC BY 4.0.
The file is scikit-learn's copy, unchanged: 64 pixels from 0 to 16, then the digit.
"""

from pathlib import Path

import numpy as np

from readers.data import Data, Info
from readers.holdout import Holdout
from readers.images import from_arrays


def read(holdout: Holdout, fitted: Info | None = None) -> Data:
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64)
    images = (rows[:, :64] * 255 // 16).astype(np.uint8).reshape(-1, 1, 8, 8)
    return from_arrays({"train": (images, rows[:, 64])}, holdout, fitted)
