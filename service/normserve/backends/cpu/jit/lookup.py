"""The routine for Lookup kernels. It keeps the table in registers, in as few pieces as the byte shuffles allow."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import Bytes
from normserve.backends.cpu.jit.intrinsics import KERNEL_SIGNATURE, Routine, buffer_reader, minimum, unpack
from normserve.backends.cpu.jit.memory import write_results
from normserve.backends.cpu.jit.simd import INT64, Lanes, call
from normserve.backends.cpu.jit.vector_loops import Iteration, emitted, iterations
from normserve.tensors import DType

ENTRIES = 256


class Shuffle(NamedTuple):
    """An instruction that looks `width` indices up in a piece of the table that has `entries` bytes."""

    width: int
    entries: int
    emit: Callable[[Lanes, Lanes], Lanes]


def _intrinsic(name: str, *operands: Lanes) -> Lanes:
    first = operands[0]
    return Lanes(first.builder, call(first.builder, name, first.value.type, *(each.value for each in operands)))


def _vpermi2b(piece: Lanes, indices: Lanes) -> Lanes:
    low, high = piece.split(64)
    return _intrinsic("llvm.x86.avx512.vpermi2var.qi.512", low, indices, high)


def _tbl(piece: Lanes, indices: Lanes) -> Lanes:
    return _intrinsic("llvm.aarch64.neon.tbl4.v16i8", *piece.split(16), indices)


def _pshufb(name: str, width: int) -> Shuffle:
    """`pshufb` looks up separately in each 16 bytes of a register, so the piece is repeated in each of them."""
    return Shuffle(
        width, 16, lambda piece, indices: _intrinsic(name, piece.shuffle([*range(16)] * (width // 16)), indices)
    )


def _best_shuffle() -> Shuffle | None:
    if processor.VECTORS == "NEON":
        return Shuffle(16, 64, _tbl)
    by_feature = {
        "avx512vbmi": Shuffle(64, 128, _vpermi2b),
        "avx512bw": _pshufb("llvm.x86.avx512.pshuf.b.512", 64),
        "avx2": _pshufb("llvm.x86.avx2.pshuf.b", 32),
    }
    return next((shuffle for feature, shuffle in by_feature.items() if feature in processor.ENABLED), None)


def _by_shuffles(shuffle: Shuffle) -> Any:
    """The low bits of an index are looked up in every piece, and each higher bit then halves the candidates."""

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
        source, target, table, n = bind(Iteration(INT64(0), shuffle.width))
        whole = replace(table, width=shuffle.entries)
        pieces = [whole.at(start).load_raw() for start in range(0, ENTRIES, shuffle.entries)]
        for iteration in iterations(builder, count, [shuffle.width]):
            source, target, _, n = bind(iteration)
            indices = source.load_raw()
            bit = shuffle.entries
            candidates = [shuffle.emit(piece, indices & (bit - 1)) for piece in pieces]
            while len(candidates) > 1:
                chosen = indices * (128 // bit) < 0  # Moves the bit to the sign, which is what blends test.
                candidates = [
                    low.replaced_where(chosen, high)
                    for low, high in zip(candidates[::2], candidates[1::2], strict=True)
                ]
                bit *= 2
            write_results([target], candidates, [source.at(n.ahead)], n.ahead, n)

    return emitted(emit)


def lookup() -> Routine:
    """One routine serves every pair of 8-bit types. Before AVX2, a plain loop is faster than 16 narrow shuffles."""
    buffers, shuffle = buffer_reader(DType.UINT8, DType.UINT8, DType.UINT8), _best_shuffle()
    look_up: Any = shuffle and _by_shuffles(shuffle)

    def with_shuffles(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Bytes)
        (target, source), table, _ = buffers(addresses)
        start = unit * n.step
        look_up(minimum(n.step, n.size - start), source + start, target + start, table, n)

    def plain(arguments: Any, addresses: Any, unit: int) -> None:
        n = unpack(arguments, Bytes)
        (target, source), table, _ = buffers(addresses)
        for i in range(unit * n.step, minimum((unit + 1) * n.step, n.size)):
            target[i] = table[int(source[i]) & 0xFF]

    return KERNEL_SIGNATURE, with_shuffles if shuffle else plain
