"""The format of a run's folder. Nothing here imports torch.

record        run.json and config.yaml
finding       runs by folder, by short name and as `latest`, and where a new one may lie
settings      what each setting may be
metrics_file  metrics.jsonl
checkpoint_file  a checkpoint, read without torch
snapshot      source/, from the files that code_files picks, with what git knows
imports       the project's modules that a text names
snapshot_files  how a snapshot's files lie on disk: shared, or private
inputs        the files that a config names, and their fingerprints
_listings     the files of those folders, to name one that has changed
changes       what differs from those today
written       which of a folder's files the run wrote, and which a user put there
mending       puts back lost links and files
migrate       what earlier releases stored differently
_pristine     which of the machinery's files are as the template wrote them
signature     what makes two runs the same experiment
_annotations  tags, notes and verdicts
provenance    packages and machine
redact        keeps secrets out of all of these
find_secrets  tells a secret from a setting
logs          train.log and the screen
summary       runs side by side
ranking       settings by their mean over seeds and folds, with the statistics in intervals
ranking_rows  a ranking as the rows of a table
"""

from .finding import default_outputs, find_run, run_folders, weights_file
from .inputs import is_path_key, may_be_path
from .record import (
    FORMAT,
    LOCK_FILE,
    OUR_FILES,
    REPRODUCTIONS,
    RUN_FILE,
    SWEEP_FILE,
    Attempt,
    Row,
    RunRecord,
    read_json,
    read_record,
)
from .settings import flatten

__all__ = ["FORMAT", "LOCK_FILE", "OUR_FILES", "REPRODUCTIONS", "RUN_FILE"]
__all__ += ["SWEEP_FILE", "Attempt", "Row", "RunRecord", "default_outputs", "find_run", "flatten"]
__all__ += ["is_path_key", "may_be_path", "read_json", "read_record", "run_folders", "weights_file"]
