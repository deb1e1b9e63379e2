"""Makes the inputs, which are the same on every machine, and keeps them between runs."""

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
RECORD_BYTES = 100
# Small enough to stay in the CPU's cache.
CHUNK_RECORDS = 20_000
# None of these needs quoting in CSV.
SYMBOLS = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz+/", dtype=np.uint8)


def records(directory: Path, count: int) -> Path:
    """Lines laid out like gensort's ASCII records: a random 10-byte key, a number, and filler in runs of four."""
    return _cached(directory / f"records-{count}.txt", _record_chunks(count))


def text(directory: Path, copies: float) -> Path:
    """Debian's dict-gcide (40 MB), repeated."""
    return _cached(directory / f"gcide-{copies:g}.txt", _text_chunks(copies))


def noise(directory: Path, size: int) -> Path:
    """Bytes that do not compress. `size` is a multiple of 8."""
    words = _splitmix64(np.arange(1, size // 8 + 1, dtype=np.uint64))
    return _cached(directory / f"noise-{size}.bin", iter([words.astype("<u8").tobytes()]))


def _cached(path: Path, chunks: Iterator[bytes]) -> Path:
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.rename(path)
    return path


def _record_chunks(count: int) -> Iterator[bytes]:
    for first in range(0, count, CHUNK_RECORDS):
        numbers = np.arange(first, min(first + CHUNK_RECORDS, count), dtype=np.uint64)
        lines = np.full((len(numbers), RECORD_BYTES), ord(" "), dtype=np.uint8)
        lines[:, :10] = _digits(_splitmix64(2 * numbers + 1), bits=6, count=10)
        lines[:, 12:28] = ord("0")
        lines[:, 28:44] = _digits(numbers, bits=4, count=16)[:, ::-1]
        lines[:, 46:99] = _digits(_splitmix64(2 * numbers + 2), bits=4, count=14).repeat(4, axis=1)[:, :53]
        lines[:, 99] = ord("\n")
        yield lines.tobytes()


def _digits(values: NDArray[np.uint64], bits: int, count: int) -> NDArray[np.uint8]:
    """One row of symbols per value, least significant first."""
    shifts = np.arange(0, bits * count, bits, dtype=np.uint64)
    digits: NDArray[np.uint8] = (values[:, None] >> shifts).astype(np.uint8) & (2**bits - 1)
    return SYMBOLS.take(digits)


def _splitmix64(steps: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed: NDArray[np.uint64] = steps * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def _text_chunks(copies: float) -> Iterator[bytes]:
    whole, fraction = divmod(copies, 1)
    with gzip.open(DICTIONARY) as file:
        # The peers refuse the few bytes that are not UTF-8.
        dictionary = file.read().translate(None, delete=bytes(range(128, 256)))
    yield from [dictionary] * int(whole)
    yield dictionary[: int(len(dictionary) * fraction)]
