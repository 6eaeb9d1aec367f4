"""Hold the texts of a random sample of the problems in a stream of rollouts, in bounded memory."""

from typing import Any

MOST_ROLLOUTS, _MOST_CHARACTERS = 4096, 16_000_000


class TextSample:
    """Keeps all the rollouts of the problems whose digests are lowest, so that two files' samples share problems.

    Attributes:
        limit: The digest from which problems are no longer kept.
    """

    def __init__(self) -> None:
        self.limit = 2**63
        self._held: dict[int, list[tuple[int, Any]]] = {}
        self._count = self._characters = 0

    def add(self, key: int, characters: int, item: Any) -> None:
        """Offer what is to be kept of a rollout, with its problem's digest and its size."""
        if key < self.limit:
            self._held.setdefault(key, []).append((characters, item))
            self._count, self._characters = self._count + 1, self._characters + characters
            if self._is_over(1.25):
                self._shrink()

    def items(self) -> list[Any]:
        """Return what has been kept, which does not depend on the order of the stream."""
        self._shrink()
        return [item for held in self._held.values() for _, item in held]

    def _is_over(self, slack: float) -> bool:
        return self._count > slack * MOST_ROLLOUTS or self._characters > slack * _MOST_CHARACTERS

    def _shrink(self) -> None:
        keys = sorted(self._held)
        while keys and self._is_over(1):
            self.limit = keys.pop()
            dropped = self._held.pop(self.limit)
            self._count -= len(dropped)
            self._characters -= sum(characters for characters, _ in dropped)
