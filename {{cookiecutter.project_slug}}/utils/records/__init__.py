"""The run folder's format."""

from utils.records.record import *  # noqa: F403
