"""Unwrapping, counting, freezing and pre-loading a model's parameters."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import require
from ..base.text import first_few, format_table
from .tensors import as_bytes, is_sharded

log = logging.getLogger(__name__)
WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")
_UNORDERED = ("fingerprint", "cut", "trained", "compared", "missing")  # in the data's info


Names = Sequence[str]


FROZEN_ENTRY = "run.frozen"  # in a checkpoint: by module, the hash of each tensor that is left out
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def get_model_obj(model: nn.Module) -> nn.Module:
    """The model inside any torch.compile, DataParallel and DistributedDataParallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return get_model_obj(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else get_model_obj(compiled)


def without_wrapper_names(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """For a state dict that was saved through such a wrapper. `own` is the bare model's."""
    plain = {n if n in own else n.replace("_orig_mod.", ""): value for n, value in weights.items()}
    if own.keys() & plain.keys():
        return plain
    return {name.removeprefix("module."): value for name, value in plain.items()}


def report_num_trainable_parameters(model: nn.Module, per_layer: bool = False) -> int:
    layers: Counter[str] = Counter()
    for name, parameter in get_model_obj(model).named_parameters():
        layers[name.rpartition(".")[0] or name] += parameter.numel() * parameter.requires_grad
    say = log.info if log.hasHandlers() else print  # as in a notebook
    if per_layer:
        say(format_table([(name, f"{count:,}") for name, count in layers.items()]))
    total = sum(parameter.numel() for parameter in model.parameters())
    say(f"{layers.total():,} of {total:,} parameters are trainable")
    return layers.total()


def set_parameter_requires_grad(
    model: nn.Module, requires_grad: bool = False, patterns: Sequence[str] = ("*",)
) -> None:
    """Freeze or thaw the parameters and BatchNorm statistics that match, or lie under, a glob."""
    model = get_model_obj(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    statistics = [name for name, _ in model.named_buffers() if name.endswith("running_mean")]
    for pattern in patterns:
        names = [name for name in [*parameters, *statistics] if _matches(name, pattern)]
        require(names, f"freeze: {pattern!r} matches none of {_some(list(parameters))}")
        for name in names:
            if name in parameters:
                parameters[name].requires_grad_(requires_grad)
            owner: Any = model.get_submodule(name.rpartition(".")[0])
            if hasattr(owner, "running_mean"):
                if not hasattr(owner, "statistics_frozen"):
                    owner.register_forward_pre_hook(_hold_statistics)
                owner.statistics_frozen = not requires_grad
                owner.train(requires_grad and model.training)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def parameter_groups(model: nn.Module, rules: Any, defaults: Mapping[str, Any]) -> list[Any]:
    """For an optimizer. Each rule picks by `match` or `max_dims`, and replaces some `defaults`.

    Parameters that several rules pick form a group with the settings of all, the last one's on top.
    """
    if not rules:
        return list(model.parameters())
    parameters = dict(get_model_obj(model).named_parameters())
    picked = {label: _pick(label, rule, parameters, defaults) for label, rule in rules.items()}
    groups: dict[tuple[str, ...], dict[str, Any]] = {(): {"params": []}}
    for name, parameter in parameters.items():
        labels = tuple(label for label in rules if name in picked[label])
        if labels not in groups:
            own = {k: v for label in labels for k, v in rules[label].items() if k in defaults}
            own = {
                k: list(v) if isinstance(v, Sequence) and v != str(v) else v for k, v in own.items()
            }
            groups[labels] = {"params": [], "name": "+".join(labels), **own}
        groups[labels]["params"].append(parameter)
    return [group for group in groups.values() if group["params"]]


def _pick(
    label: str, rule: Any, parameters: dict[str, nn.Parameter], defaults: Mapping[str, Any]
) -> set[str]:
    example = "{match: [head], lr: 0.01}"
    require(isinstance(rule, Mapping), f"groups.{label} must be like {example}")
    unknown = [key for key in rule if key not in ("match", "max_dims", *defaults)]
    require(not unknown, f"groups.{label} has {unknown}, which the optimizer's config does not")
    patterns = rule.get("match", "*")
    names = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in parameters if _matches(name, str(pattern))}
        require(found, f"groups.{label}: {pattern!r} matches none of {_some(list(parameters))}")
        names |= found
    return {name for name in names if parameters[name].ndim <= rule.get("max_dims", 99)}


def gradient_norm(model: nn.Module) -> torch.Tensor:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norm: Any = nn.utils.get_total_norm(dense)
    return norm.full_tensor() if is_sharded(norm) else norm


def _hold_statistics(norm: nn.Module, _inputs: object) -> None:
    if norm.statistics_frozen:  # a hook, since every model.train() would undo a plain eval()
        norm.training = False


def modules_in(checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of its entries that are a module's weights."""
    entries = {n: e for n, e in checkpoint.items() if isinstance(e, dict) and "gradients" not in n}
    return [n for n, e in entries.items() if e and all(map(torch.is_tensor, e.values()))]


def load_matching_weights(
    model: nn.Module,
    saved: Mapping[str, Any],
    data_info: Mapping[str, Any] | None = None,
    module: str | None = None,
) -> None:
    """Load each tensor of a checkpoint or state dict whose name and shape fit; name the rest.

    `module` is the name that a run tracked the weights under, if that was none of the usual ones.
    """
    tracked = ", ".join(modules_in(saved))
    require(module is None or module in modules_in(saved), f"no {module} there; it has {tracked}")
    saved = {**saved, "model": saved[module]} if module else saved
    is_plain = "step" not in saved or not tracked or any(key in saved for key in WEIGHT_KEYS)
    require(is_plain, f"that run tracked {tracked}; choose one, as in RUN:{tracked.split(',')[0]}")
    weights = next((saved[key] for key in WEIGHT_KEYS if isinstance(saved.get(key), dict)), saved)
    own = model.state_dict()
    offered = without_wrapper_names(weights, own) | frozen_stand_ins(model, weights_left_out(saved))
    by_position = _match_by_name(offered, own, saved.get("data", {}), data_info or {})
    fitting = {
        name: value
        for name, value in offered.items()
        if name in own and torch.is_tensor(value) and value.shape == own[name].shape
    }
    require(
        any(value.ndim for value in fitting.values()),
        f"no weights fit this model. It has {_some(list(own))}; the file has "
        f"{_some(list(offered))}. Choose the model that made the file.",
    )
    model.load_state_dict(fitting, strict=False)
    log.info(f"first weights: loaded {len(fitting)} of {len(own)} tensors: {_some(list(fitting))}")
    fixed = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for name in own:
        if name not in fitting:
            shape = list(getattr(offered[name], "shape", ())) if name in offered else "none"
            log.info(f"  not loaded: {name} needs {list(own[name].shape)}, the file has {shape}")
            if name in fixed:
                log.warning(f"{name} was not loaded but is frozen, so it stays random")
    for key in by_position:
        log.warning(f"the first weights had other {key} than this data, and are loaded by position")
    if unused := [name for name in offered if name not in own]:
        log.info(f"  not used: {_some(unused)}")


def _match_by_name(
    offered: dict[str, Any], own: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> list[str]:
    """Returns what differs between the two data's infos, and could not be matched.

    `new["names"]` is the dotted name of a function from an info to its inputs and its classes.
    """
    names: Any = resolve_name(new["names"]) if "names" in new else lambda info: ([], [])
    unmatched = [key for key in new if _is_a_list_of_names(new[key]) and key not in _UNORDERED]
    unmatched = [key for key in unmatched if old.get(key, new[key]) != new[key]]
    sides = zip(("inputs", "classes"), ("columns", "classes"), names(old), names(new), strict=True)
    for side, key, theirs, mine in sides:
        if theirs and mine and (theirs == mine or rearrange(offered, own, side, theirs, mine)):
            unmatched = [other for other in unmatched if other != key]
    return unmatched


def _is_a_list_of_names(value: Any) -> bool:
    """Such as classes, whose order gives the weights their meaning; not sizes or statistics."""
    return isinstance(value, list | str) and not all(isinstance(one, int | float) for one in value)


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def rearrange(
    offered: dict[str, Any], own: Mapping[str, Tensor], side: str, old: Names, new: Names
) -> bool:
    """Change `offered` for one `side`, "inputs" or "classes". Returns whether a layer was found.

    The inputs are the columns of the model's first matrix, and the classes are the rows of its
    last. The vectors beyond either, such as a bias or a norm, have an entry for each as well.
    """
    axes: dict[str, int] = {}
    for name in list(own)[:: 1 if side == "inputs" else -1]:
        mine = own[name]
        theirs = offered.get(name)
        axis = int(side == "inputs" and getattr(mine, "ndim", 0) > 1)
        if torch.is_tensor(theirs) and mine.shape[axis : axis + 1] == (len(new),):
            wanted = (*mine.shape[:axis], len(old), *mine.shape[axis + 1 :])
            axes |= {name: axis} if theirs.shape == wanted else {}
        if getattr(mine, "ndim", 0) > 1:
            break
    if not any(own[name].ndim > 1 for name in axes):
        return False
    places = {name: place for place, name in enumerate(old)}
    near = {name.casefold(): places[name] for name in sorted(places.keys() - {*new})}
    places |= {n: near[n.casefold()] for n in new if n not in places and n.casefold() in near}
    shared = {place: places[name] for place, name in enumerate(new) if name in places}
    for name, axis in axes.items():
        values = own[name].detach().cpu().clone()
        if axis and shared:  # a new input starts with no effect on the answer
            values.zero_()
        taken = offered[name].movedim(axis, 0)[list(shared.values())]
        values.movedim(axis, 0)[list(shared)] = taken.to(values.dtype)
        offered[name] = values
    fresh = [name for name in new if name not in places]
    log.info(
        f"first weights: {len(shared)} of {len(new)} {side} are matched by name, in "
        + ", ".join(axes)
        + (f"; these start afresh: {first_few(fresh, 8)}" if fresh else "")
    )
    return True


class FrozenParameters:
    """Those of a module that need no gradient. All ranks must make the same calls."""

    def __init__(self, module: nn.Module) -> None:
        named = module.named_parameters(remove_duplicate=False)
        self._tensors = {name: tensor for name, tensor in named if not tensor.requires_grad}
        self._sums = {name: _quick_sum(tensor) for name, tensor in self._tensors.items()}
        self._hashes = {name: _hash(tensor) for name, tensor in self._tensors.items()}

    def unchanged(self) -> dict[str, str]:
        """With their hashes. One that changes without a gradient, as an EMA does, must be saved."""
        return {
            name: self._hashes[name]
            for name, tensor in self._tensors.items()
            if _quick_sum(tensor) == self._sums[name]
        }


def weights_left_out(checkpoint: Mapping[str, Any], name: str = "model") -> dict[str, str]:
    return checkpoint.get(FROZEN_ENTRY, {}).get(name, {})


def frozen_stand_ins(module: nn.Module, hashes: Mapping[str, str]) -> dict[str, Tensor]:
    """The module's own tensors for those that were left out, provided that they are the same."""
    own = module.state_dict() if hashes else {}
    wrong = [name for name in hashes if name not in own or _hash(own[name]) != hashes[name]]
    require(
        not wrong,
        f"the checkpoint leaves out its frozen weights, and {len(wrong)} of those that were built "
        f"now are not the same, such as {', '.join(wrong[:2])}. Put back the pretrained weights "
        "or those that the run began with; `runs.py show` gives a hub model's revision.",
    )
    return {name: own[name] for name in hashes}


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(as_bytes(_whole(tensor)).data).hexdigest()[:16]


def _quick_sum(tensor: Tensor) -> int:
    """Of its bits, where it lies. Hashing at every save would hold up training."""
    kind = INTEGERS.get(tensor.element_size(), torch.int64)
    return int(_whole(tensor.detach()).view(kind).sum(dtype=kind))
