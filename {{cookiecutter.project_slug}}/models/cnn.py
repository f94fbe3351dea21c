"""A small convolutional network for images of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from utils.base.errors import require


class CNN(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channels: Sequence[int] = (32, 64, 128),
        depth: int = 1,
        dropout: float = 0.1,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        require(
            len(input_shape) == 3, "model=cnn needs images; use model=mlp, or model=gpt for text"
        )
        require(min(*channels, depth, 1) > 0, "model.channels and model.depth must be 1 or more")
        require(0 <= dropout < 1, f"model.dropout={dropout} must be at least 0 and below 1")
        inputs, height, width = input_shape
        self.body = nn.Sequential()
        for stage, outputs in enumerate(channels):
            for remaining in reversed(range(depth if stage else 1)):
                self.body.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
                if not remaining and min(height, width) > 2:  # pooling first makes the rest cheap
                    self.body.append(nn.MaxPool2d(2, ceil_mode=True))
                    height = -(-height // 2)
                    width = -(-width // 2)
                # With the usual momentum, the statistics would lag through all of a short run.
                self.body.extend([nn.BatchNorm2d(outputs, momentum=0.3), nn.ReLU(inplace=True)])
                inputs = outputs
        self.dropout = nn.Dropout(dropout)
        self.mirror = mirror
        self.head = nn.Linear(inputs * height * width, num_outputs)

    def forward(self, images: Tensor) -> Tensor:
        if self.mirror and not self.training:
            return (self._logits(images) + self._logits(images.flip(3))) / 2
        return self._logits(images)

    def _logits(self, images: Tensor) -> Tensor:
        # Its kernels are quicker, but BatchNorm's backward pass on MPS has got it wrong.
        layout = torch.contiguous_format if images.is_mps else torch.channels_last
        images = images.to(torch.float32, memory_format=layout)
        return self.head(self.dropout(self.body(images).flatten(1)))
