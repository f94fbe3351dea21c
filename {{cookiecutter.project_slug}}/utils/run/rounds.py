"""A released import path. `Run` is in loop.py, and its rounds are in _rounds.py."""

from utils.run.loop import Run as Run
