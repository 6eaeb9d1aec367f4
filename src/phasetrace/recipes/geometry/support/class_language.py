"""A generated language in which the last two tokens' classes give the next class, and a tiny transformer for it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

CLASSES, SEQUENCE_TOKENS = 8, 8
_NOISE, _HEADS, _INIT_STD = 0.3, 2, 0.02


class ClassLanguage:
    """Tokens fall into 8 classes. A table gives the next class, except three times in ten, when any class may follow.

    Args:
        vocabulary: The number of tokens, a multiple of 8. A token's class is its id modulo 8.
        is_skewed: Whether the tokens of a class follow Zipf's law, or are equally frequent.
        seed: Chooses the table and the sequences.
    """

    def __init__(self, vocabulary: int, is_skewed: bool, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._table = self._rng.permutation(np.arange(CLASSES**2) % CLASSES).reshape(CLASSES, CLASSES)
        weights = 1 / np.arange(1, vocabulary + 1) if is_skewed else np.ones(vocabulary)
        cumulative = weights.reshape(-1, CLASSES).T.cumsum(axis=1)
        self._cumulative = cumulative / cumulative[:, -1:]

    def draw(self, count: int, length: int) -> NDArray[np.int64]:
        """Return new sequences of token ids, of shape (count, length)."""
        classes = self._rng.integers(CLASSES, size=(count, length))
        follows_table = self._rng.random((count, length)) >= _NOISE
        for position in range(2, length):
            by_table = self.next_class(classes[:, :position])
            classes[:, position] = np.where(follows_table[:, position], by_table, classes[:, position])
        ranks = (self._rng.random((count, length, 1)) > self._cumulative[classes]).sum(axis=2)
        return np.asarray(ranks * CLASSES + classes)

    def next_class(self, sequences: NDArray[Any]) -> NDArray[np.int64]:
        """Return the class that the table gives after each sequence."""
        return np.asarray(self._table[sequences[:, -2] % CLASSES, sequences[:, -1] % CLASSES])


class OneBlockTransformer(nn.Module):
    """One pre-norm block with learned positions and an untied head. `learns_norm` is for the final norm's weights."""

    def __init__(self, vocabulary: int, width: int, *, learns_norm: bool) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(SEQUENCE_TOKENS, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.attention_output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norm = nn.LayerNorm(width, elementwise_affine=learns_norm)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_INIT_STD)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def features(self, ids: Tensor) -> Tensor:
        """Return the head's input, of shape (rows, tokens, width)."""
        states = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        heads = self.query_key_value(self.attention_norm(states)).unflatten(2, (3, _HEADS, -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.attention_output(attended.transpose(1, 2).flatten(2))
        features: Tensor = self.norm(states + self.mlp(self.mlp_norm(states)))
        return features

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(ids))
        return logits
