"""Keeps the earlier import path of utils/runbook/ working. A new project can delete this file."""

import sys

import utils.runbook

sys.modules[__name__] = utils.runbook
