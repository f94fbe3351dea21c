"""A column of free text as a model's inputs: its words, weighted by how rare they are (TF-IDF)."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers.data import Info

WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by character
MOST_WORDS = 10_000  # in the vocabulary
MOST_IN_A_CELL = 512  # different ones
SAMPLE = 100_000  # cells that the vocabulary is fitted to
LENGTH = 4.0  # of a cell's vector, which then weighs as much as 16 standardised numbers


def words_in(cell: str) -> list[str]:
    return list(dict.fromkeys(WORD.findall(cell.casefold())))


def bare(cell: str) -> str:
    """Without letter case and punctuation."""
    return " ".join(WORD.findall(cell.casefold()))


def is_free_text(cells: pd.Series) -> bool:
    """Most cells have several words and many occur only once, or there are many whole sentences."""
    few = [cell for cell in cells.iloc[:: 1 + len(cells) // 2000].tolist() if cell]
    counts = Counter(few)
    is_varied = len(counts) > 20 and list(counts.values()).count(1) > 0.2 * len(few)
    lengths = [len(re.findall(r"[\u3040-\u9fff]|\S+", cell)) for cell in counts]
    return (is_varied or len(counts) > 100) and bool(np.mean(lengths) >= (2.5 if is_varied else 5))


def fit_words(cells: pd.Series) -> Info:
    """A word counts if two training rows have it."""
    rows = [words_in(cell) for cell in cells.iloc[:: 1 + len(cells) // SAMPLE].tolist()]
    counts = Counter(word for row in rows for word in row)
    common = {word: count for word, count in counts.most_common(MOST_WORDS) if count > 1}
    weights = np.log((1 + len(rows)) / (1 + np.array([*common.values()]))) + 1
    lengths = [sum(word in common for word in row) for row in rows]
    most = min(MOST_IN_A_CELL, max(16, 2 * int(np.percentile(lengths, 99))))
    return {"words": list(common), "weights": weights.round(3).tolist(), "most_words": most}


def word_numbers(cells: pd.Series, column: Info) -> np.ndarray:
    """[most_words, cells]: each cell's words by their numbers, filled up with one past the last."""
    numbers = {word: number for number, word in enumerate(column["words"])}
    result = np.full((len(cells), column["most_words"]), len(numbers), np.float32)
    for row, cell in zip(result, cells.tolist(), strict=True):
        known = [numbers[word] for word in words_in(cell) if word in numbers][: len(row)]
        row[: len(known)] = known
    return result.T


def as_vectors(numbers: Tensor, weights: Tensor) -> Tensor:
    marks = numbers.new_zeros(len(numbers), len(weights) + 1).scatter_(1, numbers.long(), 1.0)
    return LENGTH * torch.nn.functional.normalize(marks[:, :-1] * weights)
