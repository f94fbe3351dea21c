"""A multilayer perceptron over flattened inputs."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from utils.base.errors import require


class MLP(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        input_kind: str = "",
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require(input_kind != "tokens", "model=mlp cannot read text; use model=gpt")
        require(min(hidden, default=1) > 0, f"model.hidden={hidden} must all be 1 or more")
        require(0 <= dropout < 1, f"model.dropout={dropout} must be at least 0 and below 1")
        sizes = [math.prod(input_shape), *hidden]
        self.body = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.body.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.head = nn.Linear(sizes[-1], num_outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.reshape(inputs.shape[0], -1).float()))
