"""Replacements for library helpers that Ctrl-C or a fork can leave broken.

Python runs a signal's handler on the main thread, so only the thread that calls `Client.in_process` can be interrupted.
CPython raises the handler's exception at three kinds of place: at the start of a Python function, at the end of a
loop's body, and after a call. Code that runs on the caller's thread therefore follows these rules:

- It takes a lock only as `with lock:` on a plain `threading.Lock`, which is written in C. `Condition`, `Event` and
  `concurrent.futures.Future` take theirs in Python, and the caches of cachetools update several tables in turn, so they
  are left to the engine's own threads (`client/_engine_thread.py`).
- It computes a total from a table, or updates the two in adjacent statements with no call between them.
- It cleans up with one call of a built-in method, such as `dict.pop`, that is the first call in a `finally` block.
- Where it matters, the callback of a weak reference is a built-in method too. `weakref.finalize` is written in Python,
  and an interrupt inside it is discarded together with the rest of its work.

tests/engine/test_interrupts.py raises KeyboardInterrupt at each such place in turn.
"""

import functools
import weakref
from typing import TYPE_CHECKING, Any, Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class WeakKeyMap(Generic[Key, Value]):
    """Like `weakref.WeakKeyDictionary`, but no Python code runs to remove the entry of a key that has died."""

    def __init__(self) -> None:
        self._values: dict[weakref.ref[Key], Value] = {}

    def __contains__(self, key: Key) -> bool:
        return weakref.ref(key) in self._values

    def __setitem__(self, key: Key, value: Value) -> None:
        self._values[self._self_removing(key)] = value

    def get(self, key: Key) -> Value | None:
        return self._values.get(weakref.ref(key))

    def setdefault(self, key: Key, value: Value) -> Value:
        return self._values.setdefault(self._self_removing(key), value)

    def clear(self) -> None:
        self._values.clear()

    def _self_removing(self, key: Key) -> weakref.ref[Key]:
        return weakref.ref(key, self._values.pop)


def put_bounded(cache: dict[Key, Value], key: Key, value: Value, capacity: int) -> None:
    """Add an entry, and first drop the oldest one if the cache is full. Writers need a lock; readers do not."""
    if key not in cache and len(cache) >= capacity:
        del cache[next(iter(cache))]
    cache[key] = value


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Takes no lock. Python 3.11's has one for all instances, which a forked child may inherit while it is held."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
