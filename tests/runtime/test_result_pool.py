import weakref

from normserve.runtime.result_pool import ResultPool


def test_a_block_is_used_again_only_when_its_last_view_has_died():
    pool = ResultPool(2**20)
    memory, offset, address = pool.take(1024)
    assert address == memory[offset:].ctypes.data
    assert address % 64 == 0
    view = memory[offset:][10:].view("u2")
    del memory
    assert pool.take(1024)[2] != address
    del view
    assert pool.take(1024)[2] == address


def test_it_keeps_no_more_than_its_cap():
    pool = ResultPool(10_000)
    blocks = [pool.take(size)[0] for size in (4096, 4096, 4096, 2048, 20_000)]
    watched = list(map(weakref.ref, blocks))
    del blocks
    assert 0 < sum(block().size - 64 for block in watched if block() is not None) <= 10_000
    pool.close()
    assert all(block() is None for block in watched)
