"""The small GPT with Llama's layers, in plain PyTorch: RMSNorm, RoPE and a gated MLP."""

import torch
from torch import nn

from demo.gpt import HEAD_WIDTH, VOCABULARY


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Linear(width, 3 * width, bias=False)
        self.from_heads = nn.Linear(width, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.to_heads(x).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        query, key = rope(query, cos, sin), rope(key, cos, sin)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        result: torch.Tensor = self.from_heads(attended.transpose(1, 2).flatten(2))
        return result


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.down(nn.functional.silu(self.gate(x)) * self.up(x))
        return result


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = RMSNorm(width), Attention(width)
        self.mlp = nn.Sequential(RMSNorm(width), MLP(width))

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm(x), cos, sin)
        result: torch.Tensor = x + self.mlp(x)
        return result


class Llama(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(RMSNorm(width), nn.Linear(width, VOCABULARY))
        nn.init.normal_(self.embedding.weight, std=0.1)
        frequencies = 10000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        self.angles = nn.Buffer(torch.arange(context)[:, None] * frequencies.repeat(2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, angles = self.embedding(tokens), self.angles[: tokens.shape[1]]
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        logits: torch.Tensor = self.head(x)
        return logits
