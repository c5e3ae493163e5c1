"""What every store promises."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normserve.errors import Busy, Unavailable
from normserve.runtime.store import open_store
from normserve.runtime.store.base import file_name, plan_name
from normserve.runtime.store.memory import MemoryStore

NAMES = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", fullmatch=True)


@pytest.fixture(params=["folder", "s3", "memory"])
def replica(request, tmp_path):
    """Opens the same store again at each call."""
    if request.param == "memory":
        shared = MemoryStore()
        return lambda **_: shared
    return partial(open_store, request.getfixturevalue("bucket").location if request.param == "s3" else str(tmp_path))


@pytest.fixture
def store(replica):
    return replica()


def test_pieces_come_back_joined_for_any_replica(replica, store):
    large = np.random.default_rng(0).integers(0, 256, 6 * 2**20, np.uint8)  # past S3's threshold for parts
    version = store.create("a", [b"head", large])
    other = replica(read_only=True)
    assert other.read("a") == (b"head" + large.tobytes(), version)
    assert other.version("a") == version
    version = store.replace("a", [large, b"tail"])
    assert other.read("a") == (large.tobytes() + b"tail", version)


def test_a_missing_name(store):
    assert (store.read("a"), store.version("a"), store.delete("a"), store.names()) == (None, None, False, [])


def test_the_start_of_a_file(store):
    assert store.read_start("a", 4) is None
    store.create("a", [b"0123456789"])
    store.create("empty", [])
    assert [store.read_start("a", nbytes) for nbytes in (4, 10, 99)] == [(b"0123", 10), *[(b"0123456789", 10)] * 2]
    assert (store.read_start("empty", 4), store.read("empty")[0]) == ((b"", 0), b"")


def test_a_reader_is_told_the_size_first_and_may_refuse(store):
    def refuse(nbytes):
        raise Busy(f"No room for {nbytes}")

    store.create("a", [b"12345"])
    with pytest.raises(Busy, match="No room for 5"):
        store.read("a", refuse)


def test_create_leaves_a_taken_name_alone(store):
    version = store.create("a", [b"first"])
    assert store.create("a", [b"second"]) is None
    assert store.read("a") == (b"first", version)


def test_different_contents_of_the_same_size_have_different_versions(store):
    assert len({store.replace("a", [b"%02d" % n]) for n in range(30)}) == 30


def test_a_deleted_name_is_free_again(store):
    store.create("a", [b"first"])
    assert store.delete("a")
    assert (store.read("a"), store.names()) == (None, [])
    assert store.create("a", [b"second"])


def test_names_keep_their_letter_case_and_punctuation(store):
    names = ["conv", "Conv", "CONV", "a..b", "a.", "x.safetensors", "0-_", "Z" * 128]
    for name in names:
        assert store.create(name, [name.encode()])
    assert sorted(store.names()) == sorted(names)
    assert [store.read(name)[0].decode() for name in names] == names


@given(NAMES)
def test_file_names_suit_a_disk_that_ignores_case(name):
    file = file_name(name)
    assert (plan_name(file), file) == (name, file.lower())
    assert len(file) < 256


def test_other_files_are_not_plans(place):
    store = open_store(place.location)
    for file in ("README", ".hidden.safetensors", "Upper.safetensors", "a~ff.safetensors", "below/b.safetensors"):
        place.put(file, b"x")
    assert store.names() == []


def test_one_of_many_racing_writers_wins(replica):
    stores, start = [replica() for _ in range(4)], threading.Barrier(4)

    def race(name, writer):
        start.wait()
        return stores[writer].create(name, [bytes([writer]) * 1000])

    with ThreadPoolExecutor(4) as threads:
        for name in map(str, range(25)):
            versions = list(threads.map(race, [name] * 4, range(4)))
            (winner,) = [writer for writer, version in enumerate(versions) if version]
            assert stores[0].read(name) == (bytes([winner]) * 1000, versions[winner])


def test_a_reader_never_sees_half_a_replacement(store):
    contents = [bytes([n]) * 200_000 for n in range(20)]
    store.create("a", contents[:1])
    with ThreadPoolExecutor(1) as writer:
        writes = [writer.submit(store.replace, "a", [each]) for each in contents]
        while not writes[-1].done():
            assert store.read("a")[0] in contents
    assert store.read("a") == (contents[-1], writes[-1].result())


def test_a_store_that_is_down_does_not_look_empty(place):
    store = open_store(place.location)
    version = store.create("a", [b"kept"])
    uses = [store.names, lambda: store.read("a"), lambda: store.version("a"), lambda: store.delete("a")]
    uses.append(lambda: store.read_start("a", 1))
    with place.down(), ThreadPoolExecutor(len(uses)) as threads:
        assert [type(use.exception()) for use in list(map(threads.submit, uses))] == [Unavailable] * len(uses)
    assert store.read("a") == (b"kept", version)
