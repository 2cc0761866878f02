"""Order-preserving parallel maps over threads and over distributed processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import torch

from person_search.utils import distributed
from person_search.utils.logging import track_progress

MAX_WORKERS = 4  # each holds one frame's feature maps in memory


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, dividing torch's threads among a few workers.

    Decoding and NMS are single-threaded, so this is faster than intra-op parallelism alone. At most
    two items per worker are read ahead.
    """
    items = iter(items)
    thread_count = torch.get_num_threads()
    first_items = list(islice(items, min(thread_count, MAX_WORKERS)))
    if (worker_count := len(first_items)) < 2:
        yield from map(function, chain(first_items, items))
        return
    pool = ThreadPoolExecutor(
        worker_count, initializer=_set_thread_count, initargs=(thread_count // worker_count,)
    )
    try:
        yield from pool.map(function, chain(first_items, items), buffersize=2 * worker_count)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers changed the default for new threads


def map_distributed[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str
) -> list[R]:
    """Shard `items` across ranks, and return every `function(item)` in order on every rank.

    Args:
        function: Called once for each item, on one rank.
        items: The same sequence on every rank.
        description: The label of the progress bar.
    """
    world_size = distributed.get_world_size()
    local_items = items[distributed.get_rank() :: world_size]

    def map_local_items() -> list[R]:
        results = map_in_threads(function, local_items)
        return list(track_progress(results, description, len(local_items)))

    shards = distributed.all_gather_object(distributed.run_and_sync_errors(map_local_items))
    return [shards[index % world_size][index // world_size] for index in range(len(items))]


def _set_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets its count, so it must come first
    torch.set_num_threads(thread_count)
