"""Plan the forward passes that score a batch: shared prefixes are computed once, and rows are grouped by length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from phasetrace.data.training_rows import common_length
from phasetrace.distributed import SINGLE_PROCESS, ProcessGroup
from phasetrace.models.tokenization.tokens import Tokens

Indices = NDArray[np.int64]

_UNBOUNDED = 2**30


@dataclass(frozen=True)
class PassLimits:
    """The limits and costs from which forward passes are planned.

    Attributes:
        tokens: The most tokens in a pass, padding included.
        overhead: The fixed cost of a pass, in tokens.
        shared_row: The most tokens in a row that holds several sequences. 0 turns prefix sharing off.
        hidden_size: The model's width.
        alone: A row of more tokens than this shares a pass only with the sequences that must stay with it.
    """

    tokens: int
    overhead: int
    shared_row: int
    hidden_size: int
    alone: int = _UNBOUNDED


class PrefixTree:
    """One row of a forward pass: sequences that share prefixes, laid out as a tree of tokens in depth-first order.

    Attributes:
        ids: The token at each node.
        positions: Each node's position in its own sequence.
        ends: Where each node's subtree ends. Node j attends to node i if i <= j < ends[i].
        paths: For the index of each sequence in the row, the nodes that spell it.
    """

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: dict[int, list[int]] = {}
        self._last_ids: list[int] = []
        self._last_path: list[int] = []

    def shared_length(self, inputs: list[int]) -> int:
        """Return how many leading tokens a sequence shares with the tree's last branch."""
        return common_length(self._last_ids, inputs)

    def add(self, index: int, inputs: list[int]) -> None:
        """Add the batch's sequence number `index`, as a branch off the last one."""
        shared, size = self.shared_length(inputs), len(self.ids)
        if shared < len(inputs):
            for node in self._last_path[shared:]:
                self.ends[node] = size
            self.ids += inputs[shared:]
            self.positions += range(shared, len(inputs))
            self.ends += [_UNBOUNDED] * (len(inputs) - shared)
            self._last_ids, self._last_path = inputs, [*self._last_path[:shared], *range(size, len(self.ids))]
        self.paths[index] = self._last_path[: len(inputs)]

    @property
    def has_branches(self) -> bool:
        """Whether the row is more than one plain sequence, and so needs its own attention mask and positions."""
        return self.positions[-1] != len(self.ids) - 1


class ForwardPass:
    """The rows that go through the model together, and where their scored tokens are.

    Attributes:
        rows: The rows.
        width: The length of the longest row, to which the others are padded.
        owners: For each scored token, the index of its sequence in the batch.
        places: For each scored token, its index among all scored tokens of the batch.
        targets: For each scored token, its id.
        nodes: For each scored token, the index of the state that predicts it, in the padded rows laid end to end.
    """

    def __init__(self, rows: list[PrefixTree], sequences: Sequence[Tokens], starts: Indices) -> None:
        self.rows = rows
        self.width = max(len(row.ids) for row in rows)
        owners, places, targets, nodes = [], [], [], []
        for number, row in enumerate(rows):
            for index, path in row.paths.items():
                ids, scored, offset = sequences[index].ids, sequences[index].scored, number * self.width
                owners += [index] * len(scored)
                places += list(range(starts[index], starts[index + 1]))
                targets += [ids[position] for position in scored]
                nodes += [offset + path[position - 1] for position in scored]
        self.owners, self.places, self.targets, self.nodes = map(np.array, (owners, places, targets, nodes))


def pad_rows(rows: Sequence[list[int]], fill: int = 0) -> Indices:
    """Return lists of integers as one table, padded on the right."""
    table = np.full((len(rows), max(map(len, rows))), fill)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def tree_attention_mask(rows: Sequence[PrefixTree]) -> NDArray[np.bool_]:
    """Return which keys each query attends to, of shape (rows, queries, keys). No real token attends to padding."""
    ends = pad_rows([row.ends for row in rows], _UNBOUNDED)
    order = np.arange(ends.shape[1])
    return np.asarray((order <= order[:, None]) & (order[:, None] < ends[:, None, :]))


def token_starts(sequences: Sequence[Tokens]) -> Indices:
    """Return where each sequence's scored tokens start among all those of the batch, followed by their total."""
    return np.cumsum([0, *(len(sequence.scored) for sequence in sequences)], dtype=np.int64)


def plan_passes(
    sequences: Sequence[Tokens],
    limits: PassLimits,
    together: int = 1,
    max_groups: int | None = None,
    processes: ProcessGroup = SINGLE_PROCESS,
) -> list[ForwardPass]:
    """Return the forward passes for this process's share of the sequences.

    Every `together` consecutive sequences, such as a preference pair, are a group that stays in one pass. A pass holds
    at most `max_groups` groups.
    """
    inputs = [sequence.inputs for sequence in sequences]
    groups = [range(start, start + together) for start in range(0, len(sequences), together)]
    costs = [sum(len(inputs[index]) for index in group) for group in groups]
    groups = [groups[index] for index in processes.local_slice(costs)]
    starts, size = token_starts(sequences), max_groups or len(groups) or 1
    return [
        ForwardPass(rows, sequences, starts)
        for start in range(0, len(groups), size)
        for rows in _pack_by_length(_build_trees(groups[start : start + size], inputs, limits), limits)
    ]


def _build_trees(groups: list[range], inputs: list[list[int]], limits: PassLimits) -> list[list[PrefixTree]]:
    """Lay sequences out as prefix trees, and return those in bundles that must each stay in one pass."""
    bundles: list[list[PrefixTree]] = []
    for group in sorted(groups, key=lambda group: inputs[group[0]]):
        for index in group:
            may_join = bundles and (len(group) == 1 or index != group[0])
            if not (may_join and _is_worth_sharing(bundles[-1][-1], inputs[index], limits)):
                if index == group[0]:
                    bundles.append([])
                bundles[-1].append(PrefixTree())
            bundles[-1][-1].add(index, inputs[index])
    return bundles


def _is_worth_sharing(row: PrefixTree, inputs: list[int], limits: PassLimits) -> bool:
    """Return whether a sequence fits into a row, and costs clearly less there than in a row of its own."""

    def cost(length: int) -> float:
        # Attention under a mask costs about as much as the linear layers once a row is six hidden sizes long.
        return length * (1 + length / (6 * limits.hidden_size))

    merged = len(row.ids) + len(inputs) - row.shared_length(inputs)
    is_inside = merged == len(row.ids) and (merged <= limits.alone or merged == len(inputs))
    fits = is_inside or merged <= min(limits.shared_row, limits.tokens)
    return fits and cost(merged) - cost(len(row.ids)) < 0.9 * cost(len(inputs))


def _pack_by_length(bundles: list[list[PrefixTree]], limits: PassLimits) -> list[list[PrefixTree]]:
    """Pack bundles into passes, longest first. A new pass starts where that saves more padding than a pass costs."""
    sized = sorted(((max(len(row.ids) for row in bundle), bundle) for bundle in bundles), key=lambda pair: -pair[0])
    passes: list[list[PrefixTree]] = []
    width = 0
    for done, (length, bundle) in enumerate(sized):
        free_rows = limits.tokens // width - len(passes[-1]) if passes and width <= limits.alone else 0
        if len(bundle) > free_rows or (width - length) * min(free_rows, len(sized) - done) > limits.overhead:
            passes.append([])
            width = length
        passes[-1] += bundle
    return passes
