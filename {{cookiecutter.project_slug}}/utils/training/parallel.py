"""One model over several processes (DDP or FSDP2), with state that is the same in any layout."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..base.errors import require
from .distributed import get_world_size, is_main_process
from .model import get_model_obj, without_wrapper_names
from .tensors import is_sharded, map_tensors

log = logging.getLogger(__name__)
T = TypeVar("T")
_FEW_SHAPES = 8


def parallelize(
    model: nn.Module,
    device: torch.device,
    parallel: str,
    compile: bool | str = False,
    precision: str = "fp32",
) -> Any:
    """What to call while training. Build optimizers afterwards: FSDP replaces the parameters."""
    trainable = any(parameter.requires_grad for parameter in model.parameters())
    require(trainable, "the model has nothing left to train; narrow freeze=[...]")
    net: Any = model
    if get_world_size() > 1 and parallel == "ddp":
        # Without this flag DDP regroups gradients after its first step, which changes the order
        # of sums; a resumed run would then differ on three or more ranks.
        net = DistributedDataParallel(model, find_unused_parameters=True)
    elif get_world_size() > 1:
        shard(model, device, precision)
    if compile:
        backend = "inductor" if compile is True else compile
        known = torch.compiler.list_backends(exclude_tags=())
        require(backend in known, f"compile={compile} is not true, false or a torch backend")
        # Static shapes: otherwise the kernels depend on which batch sizes a process saw first.
        net = torch.compile(net, backend=backend, dynamic=False)
        _compile_every_shape(net)
    return net


def _compile_every_shape(net: Any) -> None:
    """Past its limit torch would run new shapes uncompiled, and after a resume those are others."""
    config = torch._dynamo.config
    shapes = set[str]()
    config.cache_size_limit = config.accumulated_cache_size_limit = 1 << 30

    def note_shape(_net: object, *inputs: object) -> None:
        if len(shapes) <= _FEW_SHAPES:
            sizes: list[torch.Size] = []
            map_tensors(lambda tensor: sizes.append(tensor.shape), inputs)
            shapes.add(str(sizes))
            if len(shapes) > _FEW_SHAPES:
                log.warning(
                    "each new shape of batch is compiled again, which is slow but resumes exactly. "
                    "Pad the batches to a few lengths, or set compile=false."
                )

    net.register_forward_pre_hook(note_shape, with_kwargs=True)


def shard(model: nn.Module, device: torch.device, precision: str) -> None:
    """With FSDP, so that only one block at a time is whole in memory."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (get_world_size(),))
    # Gathered in fp32, each weight's autocast copy would stay whole until the backward pass.
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    for module in model.modules() if dtype else ():
        is_cpu_norm = device.type == "cpu" and "Norm" in type(module).__name__
        if is_cpu_norm or hasattr(module, "running_mean"):  # their kernels need fp32 weights
            fully_shard(module, mesh=mesh)
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [block for stack in stacks for block in stack if list(block.children())]
    for unit in [*reversed(blocks), model]:
        if not isinstance(unit, nn.ModuleList | nn.ModuleDict):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def sync_on_last(net: Any, micro_batches: Sequence[T]) -> Iterator[T]:
    """Yield the micro-batches. DDP exchanges gradients only in the last one's backward pass.

    FSDP does so in each, since it would otherwise keep whole gradients.
    """
    if get_world_size() > 1 and hasattr(net, "set_requires_gradient_sync"):
        _share_buffers(net)  # DDP does this itself
    if len(micro_batches) > 1:
        with getattr(net, "no_sync", nullcontext)():
            yield from micro_batches[:-1]
    yield micro_batches[-1]


def _share_buffers(model: nn.Module) -> None:
    """Rank 0's are the ones that a checkpoint holds, so no other's may have a lasting effect."""
    for buffer in model.buffers() if get_world_size() > 1 else ():
        shared = buffer.detach().contiguous()
        dist.broadcast(shared, src=0)
        buffer.detach().copy_(shared)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, on the BatchNorm statistics that a checkpoint holds."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        _share_buffers(model)
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def full_state(owner: Any) -> Any:
    """`owner.state_dict()` under plain names, whole on rank 0. All ranks must call it."""

    def whole(tensor: Any) -> Tensor | None:
        if not is_sharded(tensor):
            return tensor
        gathered = tensor.full_tensor()
        return gathered.cpu() if is_main_process() else None

    owner = get_model_obj(owner) if isinstance(owner, nn.Module) else owner
    return map_tensors(whole, owner.state_dict())


def load_full_state(owner: Any, state: Any) -> None:
    """The reverse of `full_state`, for whatever layout `owner` has now."""
    if isinstance(owner, nn.Module):
        owner = get_model_obj(owner)
        own = owner.state_dict()
        state = without_wrapper_names(state, own) if state.keys() != own.keys() else state
        for name, current in own.items():
            if name in state and is_sharded(current) and not is_sharded(state[name]):
                state[name] = _laid_out_like(current, state[name])
    elif isinstance(owner, torch.optim.Optimizer):
        parameters = [parameter for group in owner.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            for name, value in state["state"].get(index, {}).items():
                state["state"][index][name] = _laid_out_like(parameter, value)
        return _load_optimizer(owner, parameters, state)
    owner.load_state_dict(state)


def _load_optimizer(optimizer: torch.optim.Optimizer, parameters: list[Tensor], state: Any) -> None:
    """torch's own load makes new groups, which a script may hold, and casts the state."""
    groups = optimizer.param_groups
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():  # or 2.16 warns
        optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        for key, value in dict(loaded).items():
            if torch.is_tensor(value) and torch.is_tensor(group.get(key)):
                group[key].detach().copy_(value)
            elif key != "params":
                group[key] = value
    optimizer.param_groups = groups
    for index, parameter in enumerate(parameters):
        for name, saved in state["state"].get(index, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if torch.is_tensor(saved) and torch.is_tensor(loaded) and name != "step":
                optimizer.state[parameter][name] = saved.to(loaded.device)


def _laid_out_like(current: Any, value: Any) -> Any:
    if getattr(value, "shape", None) != current.shape or value.layout != torch.strided:
        return value
    if not is_sharded(current):  # fused optimizers pair entries by their place in memory
        is_alike = value.stride() == current.stride()
        return value if is_alike else torch.empty_like(current, dtype=value.dtype).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, current.device_mesh, current.placements)
