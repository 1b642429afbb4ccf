"""The prefix cache: whole blocks of prompts, of which the least recently used go first."""

from collections.abc import Sequence


class PrefixCache:
    def __init__(self, block_size: int, blocks: int) -> None:
        self._block_size, self._capacity = block_size, blocks
        self._blocks: dict[int, None] = {}

    def add(self, prompt: Sequence[str], salt: object) -> int:
        """Store the prompt's blocks, and return how many of its first tokens were there before."""
        size, keys = self._block_size, [hash(str(salt))]
        for end in range(size, len(prompt) + 1, size):
            keys.append(hash((keys[-1], *prompt[end - size : end])))
        found = sum(key in self._blocks for key in keys[1:])
        # Last block first, so that a prompt is evicted from its end and what stays is a prefix.
        for key in reversed(keys[1:]):
            self._blocks[key] = self._blocks.pop(key, None)
        while len(self._blocks) > self._capacity:
            del self._blocks[next(iter(self._blocks))]
        return found * size
