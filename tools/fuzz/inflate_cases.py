"""Compares our inflater with zlib, also on streams that no usual compressor writes."""

from __future__ import annotations

import itertools
import random
import zlib

import numpy as np

from shmloader.imaging import engines

from .mutations import damage

_ORDER = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15]
_FIXED = [8] * 144 + [9] * 112 + [7] * 24 + [8] * 8, [5] * 32
_LENGTH_BITS = [max(0, symbol // 4 - 1) for symbol in range(28)] + [0, 0, 0]
_LENGTHS = [*itertools.accumulate((1 << n for n in _LENGTH_BITS[:27]), initial=3), 258, 258, 258]
_DISTANCE_BITS = [max(0, symbol // 2 - 1) for symbol in range(32)]
_DISTANCES = list(itertools.accumulate((1 << n for n in _DISTANCE_BITS), initial=1))


def check_inflate(rng: random.Random) -> bool:
    """Inflate a random stream. Returns whether it was valid, on which zlib must agree."""
    stream, plain = rng.choice([_written_by_zlib, _written_by_hand, _written_by_hand])(rng)
    if rng.random() < 0.2:
        stream = bytes(damage(bytearray(stream), rng))
    size = max(2, len(plain) + rng.choice([0] * 20 + [-300, -1, 1]))
    try:
        expected: bytes | None = zlib.decompress(stream)
    except zlib.error:
        expected = None
    if expected is not None and len(expected) != size:
        expected = None
    cuts = sorted(rng.choices(range(len(stream) + 1), k=rng.choice([0, 1, 5, 200])))
    # Each array owns its buffer, so the sanitizer sees any read past the end of a chunk.
    chunks = tuple(part.copy().data for part in np.split(np.frombuffer(stream, np.uint8), cuts))
    # The bytes start with a zero, so they are one row of grey pixels with no filter.
    ours = engines.kernels.decode_png(chunks, size - 1, 1, 1, size - 1, 1, True, engines.simd)
    assert (ours and ours[:size]) == expected, "the inflater and zlib differ"
    return expected is not None


def _written_by_zlib(rng: random.Random) -> tuple[bytes, bytes]:
    strategy, stream, plain = rng.randrange(5), b"", b""
    compressor = zlib.compressobj(
        rng.randint(0, 9), 8, rng.randint(9, 15), rng.randint(1, 9), strategy
    )
    for _ in range(rng.randint(1, 6)):
        size, spread = rng.randint(1, rng.choice([20, 9000])), rng.choice([0.3, 3, 100])
        noise = np.random.default_rng(rng.getrandbits(32)).laplace(0, spread, size)
        period = rng.choice([size, rng.randint(1, 40)])
        part = b"\0" + np.resize(noise.astype(np.int64)[:period], size).astype(np.uint8).tobytes()
        stream += compressor.compress(part) + compressor.flush(rng.choice([0, 0, 1, 2, 3]))
        plain += part
    return stream + compressor.flush(), plain


class _BlockWriter:
    """Writes random DEFLATE blocks. A few break a rule, but have the checksum of what they mean."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.bits, self.plain = rng, "", bytearray()

    def number(self, value: int, count: int) -> None:
        self.bits += f"{value:0{count}b}"[::-1][:count]

    def to_bytes(self) -> bytes:
        return int(self.bits[::-1], 2).to_bytes(-(-len(self.bits) // 8), "little")

    def breaks_rule(self) -> bool:
        return self.rng.random() < 0.015

    def stored_block(self, data: bytes) -> None:
        self.number(0, 2)
        self.number(0, -len(self.bits) % 8)
        self.number(len(data) | (0xFFFF ^ len(data) ^ self.breaks_rule()) << 16, 32)
        self.number(int.from_bytes(data, "little"), 8 * len(data))
        self.plain += data

    def fixed_block(self) -> None:
        self.number(3 if self.breaks_rule() else 1, 2)
        self.symbols(*_FIXED)

    def dynamic_block(self) -> None:
        rng, spare = self.rng, 2 * self.breaks_rule()
        literals = self.code_lengths(rng.choice([257, 270, 286]) + spare, 15, {256})
        distances = self.code_lengths(rng.choice([1, 8, 30]) + spare, 15, set())
        runs = []  # of a symbol, a number, and the bits of the number
        for length, group in itertools.groupby(literals + distances):
            count = len(list(group)) + (rng.random() < 0.0003)
            runs.append((length, 0, 0))
            count -= 1
            while count:
                zeros = [(17, 3, 3), (18, 11, 7)] if length == 0 else []
                choices = [(length, 1, 0), (16, 3, 2), *zeros]
                symbol, least, bits = rng.choice([c for c in choices if c[1] <= count])
                runs.append((symbol, extra := min(count - least, (1 << bits) - 1), bits))
                count -= least + extra
        lengths = self.code_lengths(19, 7, {symbol for symbol, _, _ in runs})
        self.number(2 | (len(literals) - 257) << 2 | (len(distances) - 1) << 7 | 15 << 12, 16)
        for symbol in _ORDER:
            self.number(lengths[symbol], 3)
        codes = _codes(lengths)
        for symbol, extra, bits in runs:
            self.bits += codes[symbol]
            self.number(extra, bits)
        self.symbols(literals, distances)

    def code_lengths(self, size: int, longest: int, needed: set[int]) -> list[int]:
        """Return the depths of the leaves of a random tree, which may be very uneven."""
        rng, lengths = self.rng, [0] * size
        others = rng.randint(0, min(size, rng.choice([2, 9, 300])))
        symbols = list(needed | set(rng.sample(range(size), others)))
        leaves = len(symbols) + self.breaks_rule()  # a spare one makes the code incomplete
        depths, bias = [1, 1], rng.choice([0, 0.5, 0.9])
        while len(depths) < leaves:
            at = -1 if rng.random() < bias else rng.randrange(len(depths))
            if depths[at] < longest:
                depths += [depths.pop(at) + 1] * 2
        rng.shuffle(symbols)
        for symbol, depth in zip(symbols, depths, strict=False):
            lengths[symbol] = depth
        if self.breaks_rule():  # more codes than there is room for
            lengths[rng.randrange(size)] = longest
        return lengths

    def symbols(self, literal_lengths: list[int], distance_lengths: list[int]) -> None:
        rng, plain = self.rng, self.plain
        literals, distances = _codes(literal_lengths), _codes(distance_lengths)
        allowed = 2 * self.breaks_rule()
        reach = len(plain) + 300 * self.breaks_rule()
        near = [s for s in distances if s < 30 + allowed and _DISTANCES[s] <= reach]
        usable = [s for s in literals if s < 256 or (near and 256 < s < 286 + allowed)]
        weights = [0.7 ** literal_lengths[symbol] for symbol in usable]
        for symbol in rng.choices(usable, weights, k=rng.choice([0, 9, 300])) if usable else []:
            self.bits += literals[symbol]
            if symbol < 256:
                plain.append(symbol)
                continue
            bits = _LENGTH_BITS[symbol - 257]
            self.number(extra := rng.getrandbits(bits), bits)
            length, far = _LENGTHS[symbol - 257] + extra, rng.choice(near)
            self.bits += distances[far]
            extra = min(rng.getrandbits(_DISTANCE_BITS[far]), reach - _DISTANCES[far])
            self.number(extra, _DISTANCE_BITS[far])
            plain += (plain[-_DISTANCES[far] - extra :][:length] * length)[:length]
        self.bits += literals[256]


def _codes(lengths: list[int]) -> dict[int, str]:
    codes, code = {}, 0
    for length, symbol in sorted((n, symbol) for symbol, n in enumerate(lengths) if n):
        codes[symbol] = f"{code >> (15 - length):0{length}b}"
        code += 1 << (15 - length)
    return codes


def _written_by_hand(rng: random.Random) -> tuple[bytes, bytes]:
    writer = _BlockWriter(rng)
    writer.number(0, 1)
    writer.stored_block(b"\0" + rng.randbytes(rng.choice([1, 40, 4000, 33_000])))
    for left in reversed(range(rng.randint(1, 4))):
        writer.number(left == 0, 1)
        if (choice := rng.random()) < 0.15:
            writer.stored_block(rng.randbytes(rng.choice([0, 1, 300])))
        elif choice < 0.3:
            writer.fixed_block()
        else:
            writer.dynamic_block()
    header = rng.choice([0x7920, 0x8800, 0x7700]) if writer.breaks_rule() else 0x7800
    header += -header % 31
    checksum = zlib.adler32(writer.plain).to_bytes(4, "big")
    return header.to_bytes(2, "big") + writer.to_bytes() + checksum, bytes(writer.plain)
