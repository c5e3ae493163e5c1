"""Memory for the results that an in-process caller gets to keep. It does not count against the memory budget.

The C allocator gives large blocks back to the system, and faulting their pages in again takes several times as long as
a kernel does. So the pool remembers its latest blocks, and uses one again when no array refers to it any more.
`Memory.lease` does the same within the budget, but its accounting takes longer than a small kernel.
"""

import sys
import threading

import numpy as np

from normserve.tensors import CACHE_LINE, address_of

_MAX_BLOCKS = 64
_MAX_BLOCKS_OF_A_SIZE = 8
"""The most blocks of one size. Without a limit, each call would search all the results that the caller still holds."""

Block = tuple[np.ndarray, int, int]
"""A flat uint8 array that owns its memory, the offset of its first whole cache line, and that line's address."""


def _references_when_unused() -> int:
    """The reference count of an unused block, as `ResultPool.take` sees it. It depends on the version of Python."""
    blocks = [(np.empty(1), 0, 0)]
    for memory, _, _ in blocks:
        count = sys.getrefcount(memory)
    return count


_UNUSED = _references_when_unused()


class ResultPool:
    """A pool of blocks for results. Any thread may use it, under the rules in `normserve.interrupt_safe`.

    It remembers at most `cap` bytes. A block that it has forgotten is freed as usual, when its last array dies.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._blocks: dict[int, tuple[Block, ...]] = {}
        """The blocks of each size. The size that was allocated last comes last. Only writing takes the lock."""
        self._lock = threading.Lock()

    def take(self, size: int) -> Block:
        """Returns a block of `size` bytes. The pool does not reuse it while it or any view of it is referenced."""
        # Two threads cannot both take a block, because each refers to it before it counts the references.
        for memory, offset, address in self._blocks.get(size, ()):
            if sys.getrefcount(memory) == _UNUSED:
                return memory, offset, address
        memory = np.empty(size + CACHE_LINE, np.uint8)
        offset = -address_of(memory) % CACHE_LINE
        address = address_of(memory) + offset
        with self._lock:
            if room := min(_MAX_BLOCKS_OF_A_SIZE, self._cap // size):
                self._blocks[size] = (*self._blocks.pop(size, ()), (memory, offset, address))[-room:]
            while self._is_over_its_limits():
                del self._blocks[next(iter(self._blocks))]
        return memory, offset, address

    def _is_over_its_limits(self) -> bool:
        sizes = [size for size, blocks in self._blocks.items() for _ in blocks]
        return len(sizes) > _MAX_BLOCKS or sum(sizes) > self._cap

    def close(self) -> None:
        with self._lock:
            self._cap = 0
            self._blocks.clear()
