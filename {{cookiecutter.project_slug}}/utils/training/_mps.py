"""What Apple's GPUs need in order to run ordinary models."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def prepare() -> None:
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)  # Embedding has no such kernel
    _mend_attention()


@cache
def _mend_attention() -> None:
    functional.scaled_dot_product_attention = allowing_dropout(  # type: ignore[assignment]
        functional.scaled_dot_product_attention
    )


def allowing_dropout(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Where no input needs a gradient, as in a frozen layer, MPS takes a kernel with no dropout."""

    @wraps(attend)
    def mended(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        dropout = args[1] if len(args) > 1 else options.get("dropout_p", 0)
        is_learning = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
        if not dropout or is_learning:
            return attend(query, key, value, *args, **options)
        is_needed = torch.is_grad_enabled() and any(
            getattr(other, "requires_grad", False) for other in (*args, *options.values())
        )
        with torch.enable_grad():
            result = attend(query.detach().requires_grad_(), key, value, *args, **options)
        return result if is_needed else result.detach()

    return mended
