"""SimHash codes of embeddings, upper bounds on their similarity, and the code shards on disk.

A code holds the signs of an embedding after a fixed random rotation. Both cosine estimators have
a known variance, so a search needs to re-score only the candidates that could enter the top k.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from person_search.structures import FloatArray, l2_normalize
from person_search.utils.file_io import atomic_write

CODE_BITS = 1024
CODE_WORDS = CODE_BITS // 64
# One-sided z-score of the upper bound: P(true cosine similarity > bound) is about 5e-4.
Z_SCORE = 3.3
SHARD_SIZE = 32768  # consecutive detection ids
SHARD_DIRECTORY_NAME = "matrix"
SHARD_DTYPES = {"id": "<i8", "time": "<f8", "source": "<i4", "score": "<f4"}

Codes = NDArray[np.uint64]
# One record of columns: id, time, source and score (N,), and code (CODE_WORDS, N).
Shard = NDArray[Any]


def compute_codes(embeddings: FloatArray) -> Codes:
    """Return the codes (N, CODE_WORDS) of `embeddings` (N, D)."""
    return np.packbits(embeddings @ _get_rotation(embeddings.shape[1]) > 0, axis=1).view("<u8")


class SimilarityBounds:
    """Probabilistic upper bounds on the cosine similarity of coded embeddings to `query` (D,)."""

    def __init__(self, query: FloatArray) -> None:
        [self._query_code] = compute_codes(query[None])
        rotated = l2_normalize(query @ _get_rotation(len(query)))
        signs = 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) - 1
        # The contribution to the estimate of each value of each byte of a code.
        table = rotated.reshape(-1, 8) @ signs.T / np.sqrt(2 / np.pi * CODE_BITS)
        self._lookup_table = table.astype(np.float32).ravel()
        self._variance = (np.pi / 2 - min(1, CODE_BITS / len(query))) / CODE_BITS

    def compute_hamming_bounds(self, words: Codes) -> FloatArray:
        """Return bounds (N,) from the Hamming distances of `words` (CODE_WORDS, N)."""
        distances = np.zeros(words.shape[1], np.uint16)
        for column, query_word in zip(words, self._query_code, strict=True):
            distances += np.bitwise_count(column ^ query_word)
        return _get_bounds_by_distance().take(distances)

    def compute_asymmetric_bounds(self, codes: Codes) -> FloatArray:
        """Return bounds (N,) from `codes` (N, CODE_WORDS) and the unquantized query.

        This is slower than `compute_hamming_bounds`, and has half the error.
        """
        indices = np.ascontiguousarray(codes).view(np.uint8) + 256 * np.arange(CODE_BITS // 8)
        cosines = self._lookup_table.take(indices).sum(1)
        # The lower limit covers the variance of a code's similarity to its own embedding.
        standard_errors = np.sqrt(self._variance * (1 - cosines**2).clip(min=0.25))
        return np.asarray(cosines + Z_SCORE * standard_errors)


class CodeStore:
    """A memory-mapped, rebuildable copy of an index's codes. Only full shards have files.

    Args:
        index_directory: The index's directory.
        read_rows: Returns the rows (id, time, source, score, code) with ids from its first argument
            to its second, inclusive.
    """

    def __init__(self, index_directory: Path, read_rows: Callable[[int, int], list[Any]]) -> None:
        self._directory = index_directory / SHARD_DIRECTORY_NAME
        self._read_rows = read_rows

    def load_shards(self, max_id: int) -> list[Shard]:
        """Return every shard. One without a valid file is read from the database."""
        shards = []
        for first_id, last_id in _iter_id_ranges(max_id):
            shard = self._map_shard(first_id)
            shards.append(self._build_shard(first_id, last_id) if shard is None else shard)
        return shards

    def save_shards(self, max_id: int, *, repair: bool = False) -> None:
        """Write each full shard that has no file or, with `repair`, has no valid file."""
        self._directory.mkdir(0o700, exist_ok=True)
        for first_id, last_id in _iter_id_ranges(max_id):
            path = self._get_path(first_id)
            is_saved = self._map_shard(first_id) is not None if repair else path.exists()
            if last_id - first_id + 1 == SHARD_SIZE and not is_saved:
                with atomic_write(path, private=True) as file:
                    np.save(file, self._build_shard(first_id, last_id))

    def delete_shards(self, detection_ids: Iterable[int]) -> None:
        """Delete the files that contain any of `detection_ids`."""
        for shard_index in {detection_id // SHARD_SIZE for detection_id in detection_ids}:
            self._get_path(shard_index * SHARD_SIZE).unlink(missing_ok=True)

    def _get_path(self, first_id: int) -> Path:
        return self._directory / f"{first_id}.npy"

    def _map_shard(self, first_id: int) -> Shard | None:
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(self._get_path(first_id), mmap_mode="r")).reshape(())
        return None

    def _build_shard(self, first_id: int, last_id: int) -> Shard:
        rows = self._read_rows(first_id, last_id)
        fields = [(name, dtype, (len(rows),)) for name, dtype in SHARD_DTYPES.items()]
        shard = np.zeros((), [("code", "<u8", (CODE_WORDS, len(rows))), *fields])
        for column, (name, dtype) in enumerate(SHARD_DTYPES.items()):
            shard[name] = np.array([row[column] for row in rows], dtype)  # a null time becomes NaN
        codes = np.frombuffer(b"".join(row[-1] for row in rows), "<u8")
        shard["code"] = codes.reshape(-1, CODE_WORDS).T
        return shard


def _iter_id_ranges(max_id: int) -> Iterator[tuple[int, int]]:
    for first_id in range(0, max_id + 1, SHARD_SIZE):
        yield first_id, min(first_id + SHARD_SIZE - 1, max_id)


@cache
def _get_rotation(dim: int) -> FloatArray:
    """Return a randomized Hadamard transform (dim, CODE_BITS) that is the same on every machine."""
    from scipy.linalg import hadamard  # slow to import

    size = max(CODE_BITS, 1 << (dim - 1).bit_length())
    # NumPy guarantees the stream of RandomState across releases, but not that of Generator.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (2, size))
    matrix = hadamard(size, np.float32)
    return np.asarray((signs[0, :dim, None] * matrix[:dim] * signs[1]) @ matrix[:, :CODE_BITS])


@cache
def _get_bounds_by_distance() -> FloatArray:
    fractions = np.arange(CODE_BITS + 1) / CODE_BITS
    standard_errors = np.sqrt(fractions * (1 - fractions) / CODE_BITS)
    min_angles = np.pi * (fractions - Z_SCORE * standard_errors).clip(min=0)
    return np.asarray(np.cos(min_angles), np.float32)
