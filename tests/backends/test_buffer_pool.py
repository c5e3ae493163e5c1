import pytest

from normserve.backends.buffer_pool import BufferPool, size_class


@pytest.mark.parametrize("spare", [0, 4096])
def test_a_size_class_holds_its_bytes_and_wastes_little(spare):
    for nbytes in (*range(2**16, 2**17, 997), 2**20, 2**20 + 1, 3_211_392, 2**40 - 1):
        assert nbytes <= size_class(nbytes, spare) <= nbytes * 9 // 8
        assert size_class(nbytes, spare) % 256 == 0


def test_the_longest_idle_blocks_go_first_and_an_oversized_one_displaces_none():
    freed = []
    pool = BufferPool(30, freed.append)
    for name, size in [("a", 10), ("b", 10), ("c", 10), ("huge", 31), ("d", 10)]:
        pool.give(name, size)
    assert freed == ["huge", "a"]
    assert [pool.take(10), pool.take(11), pool.take(10, kind="pinned")] == ["d", None, None]
    pool.shrink()
    assert (freed[2:], pool.idle_bytes) == (["b", "c"], 0)


def test_a_finalizer_may_give_a_block_back_in_the_middle_of_a_call():
    pool = BufferPool(10, lambda block: block == "old" and pool.give("late", 5))
    pool.give("old", 10)
    pool.shrink()
    assert pool.take(5) == "late"
