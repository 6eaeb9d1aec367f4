"""How sequences are laid out for forward passes: shared beginnings once, and rows of like length together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.data.row_shapes import common_length
from phasetrace.distributed import SINGLE_PROCESS, ProcessGroup
from phasetrace.models.tokenization.tokens import Tokens

Indices = NDArray[np.int64]

_OPEN = 2**30


@dataclass(frozen=True)
class Limits:
    """`tokens` bounds a pass, padding included, and `overhead` is a pass's fixed cost in tokens.

    A row that holds several sequences has at most `shared_row` tokens; 0 turns sharing off. One of over `alone` tokens
    shares a pass only with those that must go with it.
    """

    tokens: int
    overhead: int
    shared_row: int
    width: int
    alone: int = _OPEN


class Row:
    """A prefix tree of tokens, in depth-first order. Token j sees token i where i <= j < ends[i]."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: dict[int, list[int]] = {}
        self._last: list[int] = []
        self._path: list[int] = []

    def shared_with(self, inputs: list[int]) -> int:
        return common_length(self._last, inputs)

    def add(self, index: int, inputs: list[int]) -> None:
        shared, size = self.shared_with(inputs), len(self.ids)
        if shared < len(inputs):
            for node in self._path[shared:]:
                self.ends[node] = size
            self.ids += inputs[shared:]
            self.positions += range(shared, len(inputs))
            self.ends += [_OPEN] * (len(inputs) - shared)
            self._last, self._path = inputs, [*self._path[:shared], *range(size, len(self.ids))]
        self.paths[index] = self._path[: len(inputs)]

    @property
    def branches(self) -> bool:
        return self.positions[-1] != len(self.ids) - 1


class Pass:
    """The rows of one forward pass. Its arrays have an entry for each scored token.

    `owners` is the token's sequence, and `places` its place among all scored tokens of the batch, in order.
    """

    def __init__(self, rows: list[Row], sequences: Sequence[Tokens], starts: Indices) -> None:
        self.rows = rows
        self.width = max(len(row.ids) for row in rows)
        members = [(at, index, path) for at, row in enumerate(rows) for index, path in row.paths.items()]
        counts = [len(sequences[index].scored) for _, index, _ in members]
        self.owners = np.repeat([index for _, index, _ in members], counts)
        self.places = np.concatenate([np.arange(starts[index], starts[index + 1]) for _, index, _ in members])
        self.targets = np.array([sequences[index].ids[at] for _, index, _ in members for at in sequences[index].scored])
        nodes = np.array([path[at - 1] for _, index, path in members for at in sequences[index].scored])
        self.nodes = nodes + self.width * np.repeat([at for at, _, _ in members], counts)

    @cached_property
    def branches(self) -> bool:
        return any(row.branches for row in self.rows)

    def padded(self, field: str, fill: int) -> NDArray[Any]:
        table = np.full((len(self.rows), self.width), fill)
        for line, row in zip(table, self.rows, strict=True):
            line[: len(row.ids)] = getattr(row, field)
        return table

    def visible(self) -> NDArray[np.bool_]:
        """(rows, queries, keys). Padding sees the last branch, and nothing sees padding but itself."""
        order = np.arange(self.width)
        return np.asarray((order <= order[:, None]) & (order[:, None] < self.padded("ends", _OPEN)[:, None, :]))


def token_starts(sequences: Sequence[Tokens]) -> Indices:
    return np.cumsum([0, *(len(one.scored) for one in sequences)], dtype=np.int64)


def plan_passes(
    sequences: Sequence[Tokens],
    limits: Limits,
    together: int = 1,
    most: int | None = None,
    processes: ProcessGroup = SINGLE_PROCESS,
) -> list[Pass]:
    """This process's. Each run of `together` sequences stays in one pass, and a pass has at most `most` such runs."""
    # A sequence's last token is a target only.
    inputs = [one.ids[: one.scored[-1]] for one in sequences]
    units = [range(start, start + together) for start in range(0, len(sequences), together)]
    units = [units[at] for at in processes.own_slice([sum(len(inputs[index]) for index in unit) for unit in units])]
    starts, size = token_starts(sequences), most or len(units) or 1
    return [
        Pass(rows, sequences, starts)
        for start in range(0, len(units), size)
        for rows in _packed(_blocks(units[start : start + size], inputs, limits), limits)
    ]


def _blocks(units: list[range], inputs: list[list[int]], limits: Limits) -> list[list[Row]]:
    """Rows that must share a pass."""
    blocks: list[list[Row]] = []
    for unit in sorted(units, key=lambda unit: inputs[unit[0]]):
        for index in unit:
            may_join = blocks and (len(unit) == 1 or index != unit[0])
            if not (may_join and _worth_sharing(blocks[-1][-1], inputs[index], limits)):
                blocks += [[]] * (index == unit[0])
                blocks[-1].append(Row())
            blocks[-1][-1].add(index, inputs[index])
    return blocks


def _worth_sharing(row: Row, inputs: list[int], limits: Limits) -> bool:
    def cost(length: int) -> float:
        # Attention under a mask costs about as much as the linear layers once a row is six widths long.
        return length * (1 + length / (6 * limits.width))

    merged = len(row.ids) + len(inputs) - row.shared_with(inputs)
    is_inside = merged == len(row.ids) and (merged <= limits.alone or merged == len(inputs))
    fits = is_inside or merged <= min(limits.shared_row, limits.tokens)
    return fits and cost(merged) - cost(len(row.ids)) < 0.9 * cost(len(inputs))


def _packed(blocks: list[list[Row]], limits: Limits) -> list[list[Row]]:
    """Longest first. A new pass starts where that saves more padding than a pass costs."""
    sized = sorted(((max(len(row.ids) for row in block), block) for block in blocks), key=lambda pair: -pair[0])
    passes: list[list[Row]] = []
    width = 0
    for at, (length, block) in enumerate(sized):
        room = limits.tokens // width - len(passes[-1]) if passes and width <= limits.alone else 0
        if len(block) > room or (width - length) * min(room, len(sized) - at) > limits.overhead:
            passes.append([])
            width = length
        passes[-1] += block
    return passes
