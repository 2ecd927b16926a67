"""A small language model around any of the layers, for `demo` and `bench`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


class LanguageModel(nn.Module):
    """An embedding, residual layers with a norm before each, and a head."""

    def __init__(self, width: int, layers: Iterable[nn.Module], vocabulary: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary)
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(self.layers) + 1))

    def forward(
        self, tokens: Tensor, states: list[Any] | None = None, inplace: bool = False
    ) -> tuple[Tensor, list[Any]]:
        x = self.embedding(tokens)
        carried = []
        for norm, layer, state in zip(self.norms, self.layers, states or [None] * len(self.layers), strict=False):
            y, state = layer(norm(x), state, inplace=inplace)
            x = x + y
            carried.append(state)
        return self.head(self.norms[-1](x)), carried
