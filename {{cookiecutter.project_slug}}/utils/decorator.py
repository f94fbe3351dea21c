"""`@experiment`: makes a function `train(cfg, run)` the job of its script."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

from .base.errors import plain_errors, require
from .current import is_live
from .launch.entry import (
    INLINE,
    STARTS_ITS_OWN_JOB,
    config_called,
    is_imported_by_the_script,
    start_early,
)

Train = Callable[..., Any]


@overload
def experiment(config: Train, /) -> Train: ...
@overload
def experiment(config: str | None = None, /, **defaults: Any) -> Callable[[Train], Train]: ...
def experiment(config: Train | str | None = None, /, **defaults: Any) -> Any:
    """The settings are those of configs/base.yaml and `defaults`, or those of a named config.

    Called with no arguments, the decorated function starts the job. Called with `(cfg, run)` it is
    the plain function, and Hydra calls it with `(cfg)`.
    """
    if callable(config):
        return experiment(**defaults)(config)

    def decorate(train: Train) -> Train:
        @functools.wraps(train)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if len(args) + len(kwargs) > 1:
                return train(*args, **kwargs)
            if args or kwargs:
                from .job import execute  # late: it loads torch

                return execute(train, *args, **kwargs)
            from .launch.main import start_job  # late: the restart below need not wait for Hydra

            require(not is_live(), STARTS_ITS_OWN_JOB)
            with plain_errors():
                file = _config_of(train, config, defaults)
            return start_job(entry, file)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        optional = [inspect.Parameter(name, kind, default=None) for name in ("cfg", "run")]
        entry.__signature__ = inspect.Signature(optional)  # type: ignore[attr-defined]
        return entry

    return decorate


def _config_of(train: Train, name: str | None, defaults: dict[str, Any]) -> Path:
    from .launch.config_source import declare_inline

    script = Path(inspect.getfile(inspect.unwrap(train))).resolve()
    try:
        inspect.signature(train).bind("cfg", "run")
    except TypeError:
        require(False, f"an @experiment takes two arguments: def {train.__name__}(cfg, run)")
    if name is None:
        declare_inline({"name": script.stem} | defaults)
        return INLINE
    require(not defaults, f"give @experiment a name or defaults; these can go into {name}.yaml")
    return config_called(name, script)


if is_imported_by_the_script():
    start_early()
