import threading
import time
from itertools import count, islice

import pytest
import torch

from person_search.utils.parallel import map_in_threads


@pytest.fixture(autouse=True)
def _two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_map_in_threads_preserves_order():
    def delay_even_numbers(number):
        time.sleep(0.01 * (number % 2 == 0))
        return number

    assert list(map_in_threads(delay_even_numbers, range(9))) == list(range(9))


def test_map_in_threads_divides_threads_among_concurrent_items():
    barrier = threading.Barrier(2, timeout=10)
    thread_counts = map_in_threads(lambda _: (barrier.wait(), torch.get_num_threads())[1], range(2))
    assert list(thread_counts) == [1, 1]
    assert torch.get_num_threads() == 2


def test_map_in_threads_gives_a_single_item_every_thread():
    assert list(map_in_threads(lambda _: torch.get_num_threads(), [0])) == [2]


def test_map_in_threads_bounds_read_ahead():
    source = count()
    assert list(islice(map_in_threads(abs, source), 3)) == [0, 1, 2]
    assert next(source) < 10


def test_map_in_threads_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda number: 1 / number, [2, 1, 0, 3]))
