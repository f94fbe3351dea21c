"""Calling a config's `_target_`, with what only the running program knows filled in."""

import inspect
import logging
from collections.abc import Sequence
from functools import partial
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from ..base.errors import UserError, did_you_mean, require
from ..base.files import MANIFEST, ROOT
from ..base.text import quoting_hint


def build(cfg: DictConfig, key: str, /, **offered: Any) -> Any:
    """Like Hydra's `instantiate(cfg[key])`, but it names a wrong key or value.

    Each target takes those `offered` values that its signature names or that its config marks
    as `???`. That is how a model learns the sizes of the data.
    """
    node = cfg.get(key)
    is_target = isinstance(node, DictConfig) and "_target_" in node
    require(is_target, f"{key} needs a _target_: the class or function that makes it")
    return _build(OmegaConf.to_container(node, resolve=True), key, offered)


def _build(node: Any, key: str, offered: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_build(item, key, offered) for item in node]
    if node == "???":
        name = key.rpartition(".")[2]
        require(name in offered, f"{key} is needed; give {key}=...")
        return offered[name]
    if not isinstance(node, dict):
        return node
    given = dict(node)
    is_recursive = given.pop("_recursive_", True)
    for name, value in given.items():
        if is_recursive or not isinstance(value, dict | list):
            given[name] = _build(value, f"{key}.{name}", offered)
        elif isinstance(value, dict):  # for the target to instantiate itself
            given[name] = OmegaConf.create(value)
    if "_target_" not in given:
        return given
    path = given.pop("_target_")
    positional = given.pop("_args_", [])
    is_partial = given.pop("_partial_", False)
    given.pop("_convert_", None)  # containers always arrive as plain lists and dicts
    target = locate(path, f"{key}._target_")
    try:
        signature = inspect.signature(target)
    except ValueError:  # written in C
        pass
    else:
        unfilled = list(signature.parameters)[len(positional) :]
        given = {name: offered[name] for name in unfilled if name in offered} | given
        given |= _tensors_from_lists(signature, given)
        _check_arguments(signature, key, path, positional, given, is_partial, list(offered))
    if is_partial:
        return partial(target, *positional, **given)
    try:
        return target(*positional, **given)
    except FileNotFoundError as error:
        if not (ROOT / MANIFEST).exists() or not str(error.filename).startswith(str(ROOT)):
            raise
        raise UserError(
            f"{path} looks for {error.filename} beside its code, but a snapshot holds no data. "
            "Take the path from the config or the working directory, not from __file__; "
            "for a stored run, add --current-code."
        ) from error
    except (ValueError, TypeError) as error:
        if not path.startswith("torch."):  # the user's own code keeps its traceback
            raise
        values = ", ".join(f"{key}.{name}={node[name]}" for name in node if name in given)
        hint = quoting_hint([value for value in given.values() if isinstance(value, str)])
        raise UserError(f"{path} refuses {values}: {error}{hint}") from error


def _tensors_from_lists(signature: inspect.Signature, given: dict[str, Any]) -> dict[str, Any]:
    """YAML has no other way to give a tensor, such as a loss's class weights."""
    import torch  # late: predict.py imports this module before it restarts from the snapshot

    wanted = (torch.Tensor, torch.Tensor | None)
    names = [name for name, taken in signature.parameters.items() if taken.annotation in wanted]
    return {n: torch.tensor(given[n]).float() for n in names if isinstance(given.get(n), list)}


def locate(path: str, key: str) -> Any:
    """Import a dotted name. A failure inside the user's module keeps its traceback."""
    logging.getLogger("hydra.utils").disabled = True  # it logs each error before raising it
    try:
        return get_object(str(path))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        is_module = isinstance(cause, ModuleNotFoundError) and path.startswith(str(cause.name))
        is_attribute = isinstance(cause, AttributeError) and cause.name in path.split(".")
        if cause is not error and not is_module and not is_attribute:
            raise cause from None
        is_ours = (ROOT / str(path).partition(".")[0]).exists()
        fix = "check its spelling" + ("" if is_ours else ", or install it")
        raise UserError(f"{key}={path} was not found ({cause}); {fix}") from error


def _check_arguments(
    signature: inspect.Signature,
    key: str,
    path: str,
    positional: list[Any],
    given: dict[str, Any],
    is_partial: bool,
    offered: list[str],
) -> None:
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in given.items():
        if name not in parameters:
            hint = did_you_mean(name, parameters)
            require(takes_any, f"unknown setting {key}.{name}: {path} does not take it{hint}")
        elif value is None and parameters[name].default is None:
            continue
        elif not _fits(value, kind := parameters[name].annotation):
            wanted = inspect.formatannotation(kind).replace("collections.abc.Sequence", "list")
            raise UserError(f"{key}.{name}={value} must be of type {wanted}{quoting_hint(value)}")
    try:
        (signature.bind_partial if is_partial else signature.bind)(*positional, **given)
    except TypeError as error:
        fix = f"; only these are filled in by name: {', '.join(offered)}" if offered else ""
        if "." in key:  # an argument of another target
            fix = ", or add `_partial_: true` to pass it uncalled"
        raise UserError(f"{key}: {path} is {error}. Set it there{fix}.") from error


def _fits(value: Any, kind: Any) -> bool:
    """Whether a value from YAML suits an annotation, as far as that is easy to tell."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is UnionType:
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (Sequence, list):
        inner = arguments[0] if arguments else Any
        return isinstance(value, list | tuple) and all(_fits(item, inner) for item in value)
    if kind in (int, float, str, bool, type(None)):
        return isinstance(value, (int, float) if kind is float else kind)
    return True
