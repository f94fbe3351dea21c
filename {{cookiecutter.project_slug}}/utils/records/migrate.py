"""All that today's code knows about what earlier releases stored."""

import hashlib
from pathlib import Path

from .inputs import fingerprint

# The template's record left these files out in version 1. These are their marks in that version.
UNLISTED_IN_VERSION_1 = {
    "eval.py": [["5ab803412b0a", "11122fd6bd10ddb940300927f1e90f7d795c5525"]],
    "predict.py": [["23b8bf76caad", "a0d4bd5ed1596619c5f3dff88ac52baeb4bf1357"]],
    "tests/test_resume.py": [["473e32d401bd", "820e6fe1ba9c32c714f541729299f7275f74e6e6"]],
}


def is_earlier_fingerprint(recorded: str, today: str | None, path: Path | None) -> bool:
    """Whether an input's two fingerprints differ only because the first was taken another way."""
    if recorded == hashlib.sha256().hexdigest()[:16]:  # another run's folder counted as empty
        return True
    if path is None or not path.is_dir():
        return False
    # A database's lock file counted as data.
    return fingerprint(path, with_locks=True) == recorded and fingerprint(path) == today
