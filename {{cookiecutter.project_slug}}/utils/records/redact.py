"""Keeping the secrets in the environment out of everything that a run writes."""

import os
import re
from typing import Any

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD)?|CREDENTIALS?|AUTH)(_|$)", re.I)


def scrub(value: Any) -> Any:
    """Replace secret environment variables' values by the interpolation that reads them."""
    secrets = {
        secret: f"${{oc.env:{name}}}"
        for name, secret in os.environ.items()
        if len(secret) >= 8 and (SECRET_NAME.search(name) or re.search(r"://[^/]*:[^/]*@", secret))
        if not os.path.exists(secret)  # such as the path of a key file
    }

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner) for inner in item]
        for secret in secrets if isinstance(item, str) else ():
            item = item.replace(secret, secrets[secret])
        return item

    return clean(value)
