"""A small decoder-only transformer with rotary positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from utils.base.errors import require


def rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """Turn pairs of features by their position, so that attention sees distances."""
    first, second = vectors.chunk(2, dim=-1)
    cos = angles.cos().to(vectors.dtype)
    sin = angles.sin().to(vectors.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        hidden = 8 * width // 3  # as many weights as an ungated layer of four times the width
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [batch, heads, time, features]
        attended = functional.scaled_dot_product_attention(
            rotate(query, angles), rotate(key, angles), value, is_causal=True
        )
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        gate, features = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.dropout(self.down(functional.silu(gate) * features))


class GPT(nn.Module):
    def __init__(
        self,
        num_outputs: int,
        target_kind: str | None = "token",
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require(target_kind in ("token", None), "model=gpt needs data=text or data=tokens")
        require(min(layers, heads, width) > 0, "model.layers, heads and width must be 1 or more")
        require(width % (2 * heads) == 0, f"model.width={width} must be a multiple of {2 * heads}")
        require(0 <= dropout < 1, f"model.dropout={dropout} must be at least 0 and below 1")
        self.pairs = width // heads // 2
        self.embedding = nn.Embedding(num_outputs, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        speeds = 10000 ** -(torch.arange(self.pairs, device=tokens.device) / self.pairs)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * speeds
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return functional.linear(self.norm(x), self.embedding.weight)  # tied to the embedding
