"""A live run."""

from utils.run.loop import Run

__all__ = ["Run"]
