"""Refuses a bad slug or an occupied folder, before any file is written."""

import json
import os
import re
import sys

# tojson escapes every apostrophe, so no answer can end this string.
slug = json.loads(r'''{{ cookiecutter.project_slug | tojson }}''')  # fmt: skip

if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?", slug):
    sys.exit(
        f"error: the folder name {slug!r} must be up to 64 letters, digits, _ and -, "
        "with a letter or digit at each end, such as my_experiment"
    )
if os.listdir():
    sys.exit(f"error: {os.getcwd()} already holds files; choose another name, or empty it first")
