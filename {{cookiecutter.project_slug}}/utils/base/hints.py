"""Advice for common errors from inside torch, which have no type to tell them by."""

import re

RECIPES = "docs/recipes.md"
# These are mistakes in the settings, so a traceback would only hide the advice.
MISTAKES = {
    r"step\(\) missing 1 required positional argument: 'metrics'": (
        f"this scheduler watches a score; see 'A schedule by epoch or by score' in {RECIPES}"
    ),
    r"step\(\) missing 1 required positional argument: 'closure'": (
        f"this optimizer calls the model itself; see 'An optimizer with a closure' in {RECIPES}"
    ),
    "Expected more than 1 value per channel when training": (
        "BatchNorm got a single example; set drop_last=true, or a lower accumulate"
    ),
}
HINTS = {
    "use_deterministic_algorithms": (
        "deterministic=false allows this operation, and gives up exact resume"
    ),
    "OutOfMemoryError|MemoryError|out of memory|can't allocate memory": (
        "a higher accumulate splits each batch into smaller parts, and may be set on resume"
    ),
}


def advice(message: str, table: dict[str, str]) -> str | None:
    return next((text for pattern, text in table.items() if re.search(pattern, message)), None)
