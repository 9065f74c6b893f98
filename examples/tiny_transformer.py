"""A small causal transformer over bytes, in plain PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix_heads(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class TinyTransformer(nn.Module):
    def __init__(self, context: int, width: int = 128, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(0.05 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte of each window from those before it."""
        hidden = self.blocks(self.embedding(windows[:, :-1]) + self.positions)
        logits = functional.linear(hidden, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
