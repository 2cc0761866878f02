"""Timing of jobs in subprocesses, which isolates their peak memory and their settings."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any, Self

KIB_PER_GIB = 2**20  # in the units of ru_maxrss on Linux


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # of each repeat
    peak_gib: float
    extra: Any = None

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.seconds + other.seconds, max(self.peak_gib, other.peak_gib), self.extra
        )

    @property
    def median_seconds(self) -> float:
        return median(self.seconds)

    def __str__(self) -> str:
        spread = f"{min(self.seconds):.3g} to {max(self.seconds):.3g}, n={len(self.seconds)}"
        return f"{self.median_seconds:.3g} s ({spread}), {self.peak_gib:.2f} GiB"


def run_python(*arguments: object) -> Measurement:
    """Time a whole Python process. `extra` is its standard output."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"Command failed: {child.args!r}")
    return Measurement(
        [time.perf_counter() - start], usage.ru_maxrss / KIB_PER_GIB, output.decode()
    )


def run_command(*arguments: object) -> Measurement:
    """Time a whole `person-search` command."""
    return run_python("-m", "person_search", *arguments)


def run_job(module: str, name: str, *arguments: object) -> Measurement:
    """Run the function `name` of a benchmark `module`, which reports its own timings."""
    process = run_python("-m", f"benchmarks.{module}", name, *arguments)
    seconds, extra = json.loads(process.extra)
    return Measurement(seconds, process.peak_gib, extra)


def run_interleaved(rounds: int, *runs: Callable[[], Measurement]) -> list[Measurement]:
    """Repeat the `runs` in alternation, so that varying load affects them equally."""
    columns = zip(*([run() for run in runs] for _ in range(rounds)), strict=True)
    return [sum(rest, first) for first, *rest in columns]


def time_calls(
    function: Callable[[Any], Any], items: Iterable[Any]
) -> tuple[list[float], list[Any]]:
    """Return the seconds that `function` took on each item, and its results."""
    seconds, results = [], []
    for item in items:
        start = time.perf_counter()
        results.append(function(item))
        seconds.append(time.perf_counter() - start)
    return seconds, results


def dispatch_job(*jobs: Callable[..., tuple[list[float], Any]]) -> None:
    """Run the job that `run_job` named on the command line, and print its result as JSON."""
    name, *arguments = sys.argv[1:]
    result = {job.__name__: job for job in jobs}[name](*arguments)
    print(json.dumps(result, default=lambda array: array.tolist()))
