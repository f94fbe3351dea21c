"""Advice for common errors from inside torch, which have no type to tell them by.

If torch rewords one, only its advice is lost: nothing else may depend on these patterns.
"""

import re

OUT_OF_MEMORY = "a smaller batch takes less memory, and so does one that is split into more parts"
HINTS = {
    "use_deterministic_algorithms": (
        "deterministic=false allows this operation, and gives up exact resume"
    ),
    "MemoryError|out of memory|allocate memory|not enough memory": OUT_OF_MEMORY,
}


def advice(message: str, table: dict[str, str]) -> str | None:
    return next((text for pattern, text in table.items() if re.search(pattern, message)), None)
