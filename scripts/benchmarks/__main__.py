"""Benchmarks of this package against a baseline."""

import json
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from cyclopts import App, Parameter

from benchmarks.timing import Measurement, run_command, run_interleaved, run_job, run_python

Row = Literal[
    "seqnet", "training", "fast", "accuracy", "scoring", "galleries", "help", "video", "index"
]
CPU_REPEATS = 3
GPU_REPEATS = 30
FAST_FRAMES = 300
SEARCH_IMAGE_COUNT = 3
SAMPLED_FRAMES = 200
MIN_COMPARED_SCORE = 0.7
SAME_PERSON_IOU = 0.5
BOX = "--box", "100,100,160,260"


@Parameter(name="*")
@dataclass(kw_only=True)
class Benchmark:
    """Benchmark inputs. Each row requires some of them.

    Attributes:
        checkpoint: A SeqNet checkpoint.
        frames: A directory of large JPEG frames for SeqNet.
        fast: A model of the recipe `fast`.
        small_frames: A directory of 768x576 JPEG frames for it.
        data: A dataset with frames, to train and evaluate on.
        model: Trained weights whose accuracy is compared. May be repeated.
        labels: A directory in PRW's layout.
        results: A results file for it.
        people: The sizes of the synthetic indexes. May be repeated.
        keep: A directory that caches the synthetic indexes and videos between runs.
        rounds: How many times each measurement is repeated.
        device: Where the networks run. Memory is the host's.
    """

    checkpoint: Path | None = None
    frames: Path | None = None
    fast: Path | None = None
    small_frames: Path | None = None
    data: Path | None = None
    model: list[Path] = field(default_factory=list)
    labels: Path | None = None
    results: Path | None = None
    people: list[int] = field(default_factory=lambda: [1_000_000])
    keep: Path | None = None
    rounds: int = 3
    device: str = "cpu"
    temporary_directory: Path = field(init=False, default=Path())
    seqnet_baseline: Measurement | None = field(init=False, default=None)

    def measure_seqnet(self) -> Iterator[str]:
        weights, frames = self._convert_checkpoint(), self._list_jpegs("frames")
        search = partial(self._time_search, *frames[: 1 + SEARCH_IMAGE_COUNT], "--model", weights)
        cold, warm = search(), search()
        baseline, exact, default = run_interleaved(
            self.rounds,
            self._time_baseline,
            *(
                self._bind_job("package_jobs", "time_inference", weights, precision, *frames)
                for precision in ("fp32", "auto")
            ),
        )
        self.seqnet_baseline = baseline
        yield f"baseline, a frame: {baseline}"
        yield format_comparison("fp32, a frame", exact, baseline)
        yield f"  against the baseline: {format_agreement(baseline.extra, exact.extra[1])}"
        yield format_comparison(f"default ({default.extra[0]}), a frame", default, baseline)
        yield f"  against fp32: {format_agreement(exact.extra[1], default.extra[1])}"
        yield f"`search` of {SEARCH_IMAGE_COUNT} images: first {cold}; then {warm}"

    def measure_training(self) -> Iterator[str]:
        data = self._require_path("data")
        listing = run_job("package_jobs", "list_training_scenes", data, self._repeat_count)
        scenes = json.dumps(listing.extra)
        baseline, package, checkpointed = run_interleaved(
            self.rounds,
            self._bind_job("baseline", "time_training", self._require_path("checkpoint"), scenes),
            *(
                self._bind_job(
                    "package_jobs", "time_training", self._convert_checkpoint(), scenes, recompute
                )
                for recompute in (False, True)
            ),
        )
        yield f"baseline, a step: {baseline}"
        yield format_comparison("ours, a step", package, baseline)
        yield format_comparison("with train.recompute", checkpointed, baseline)

    def measure_fast(self) -> Iterator[str]:
        weights, frames = self._require_path("fast"), self._list_jpegs("small_frames")
        baseline = self.seqnet_baseline or self._time_baseline()
        search = partial(self._time_search, *frames[: 1 + SEARCH_IMAGE_COUNT], "--model", weights)
        yield f"`search` of {SEARCH_IMAGE_COUNT} images: first {search()}; then {search()}"
        all_frames = (frames * FAST_FRAMES)[:FAST_FRAMES]
        for precision, subset in (("fp32", all_frames[: FAST_FRAMES // 5]), ("auto", all_frames)):
            [package] = run_interleaved(
                self.rounds,
                self._bind_job("package_jobs", "time_inference", weights, precision, *subset),
            )
            yield format_comparison(
                f"{package.extra[0]}, {1 / package.median_seconds:.1f} frames a second",
                package,
                baseline,
            )

    def measure_accuracy(self) -> Iterator[str]:
        data = self._require_path("data")
        for weights in self.model:
            for precision in ("fp32", "auto"):
                run = self._bind_job("package_jobs", "time_evaluation", weights, precision, data)()
                name, mean_ap, recall = run.extra
                yield f"{weights.name} in {name}: mAP {mean_ap:.2%}, recall {recall:.2%}; {run}"

    def measure_scoring(self) -> Iterator[str]:
        inputs = self._require_path("results"), self._require_path("labels")
        baseline, package, reading, scoring = run_interleaved(
            self.rounds,
            *(
                partial(run_job, module, "time_scoring", *inputs)
                for module in ("baseline", "package_jobs")
            ),
            partial(run_python, "-m", "benchmarks.baseline", "time_reading", *inputs),
            partial(run_command, "score", inputs[0], "--data", inputs[1]),
        )
        yield f"plain loop: {baseline}"
        yield format_comparison("ours", package, baseline)
        yield f"  mAP of the loop's queries: {baseline.extra:.6f} and {package.extra:.6f}"
        yield f"reading the files: {reading}"
        ratio = scoring.median_seconds / reading.median_seconds
        yield f"`score`: {scoring}; {ratio:.1f} times as long"

    def measure_galleries(self) -> Iterator[str]:
        root = self.temporary_directory / "synthetic"
        run_python("-m", "benchmarks.synthetic_data", root)
        run_command("score", root / "results.npz", "--data", root)  # caches the annotations

        def time_all_sizes() -> Measurement:
            score = partial(
                run_command, "score", root / "results.npz", "--data", root, "--gallery-size"
            )
            runs = [score(size) for size in (50, 100, 500, 1000, 2000, 4000)]
            return Measurement(
                [sum(run.median_seconds for run in runs)], max(run.peak_gib for run in runs)
            )

        yield f"six `score` commands: {run_interleaved(self.rounds, time_all_sizes)[0]}"

    def measure_help(self) -> Iterator[str]:
        code = "from person_search.cli.main import *; main(['-h']); print('torch' in sys.modules)"
        yield f"`--help`: {run_interleaved(3 * self.rounds, partial(run_command, '--help'))[0]}"
        yield f"imports torch: {run_python('-c', code).extra.split()[-1]}"

    def measure_video(self) -> Iterator[str]:
        weights = self._require_path("fast")
        for minutes in (2, 60):
            if not (video := (self.keep or self.temporary_directory) / f"{minutes}.mp4").exists():
                run_job("large_scale", "write_video", video, minutes, *self._list_jpegs("frames"))
            out = self.temporary_directory / f"index-{minutes}"
            run = run_command(
                "index", video, "--out", out, "--model", weights, "--device", self.device
            )
            size = sum(path.stat().st_size for path in out.rglob("*")) / 1e6
            yield f"`index` of {minutes} minutes: {run}; {size:.0f} MB; {run.extra.strip()}"

    def measure_index(self) -> Iterator[str]:
        frames = sorted(self._require_path("data").rglob("*.jpg"))
        frames = frames[:: len(frames) // SAMPLED_FRAMES + 1]
        for count in self.people:
            if not (index := (self.keep or self.temporary_directory) / f"people-{count}").exists():
                run_job(
                    "large_scale", "write_index", index, self._require_path("fast"), count, *frames
                )
            for top, state in ((10, "first read"), (10, "cached"), (100, "first read")):
                run = run_job("large_scale", "time_queries", index, top, *frames)
                yield f"{count:,} people, top {top}, {state}: {run}"
            [run] = run_interleaved(self.rounds, partial(self._time_search, frames[0], index))
            yield f"  `search`: {run}"
            if count == min(self.people):
                recall = run_job("large_scale", "measure_recall", index, *frames).extra
                yield f"  recall of the exact top 100: {recall:.2%}"

    def _require_path(self, option: str) -> Path:
        if (path := getattr(self, option)) is None:
            raise SystemExit(f"This row needs --{option.replace('_', '-')}.")
        return Path(path)

    def _list_jpegs(self, option: str) -> list[Path]:
        return sorted(self._require_path(option).glob("*.jpg"))

    def _convert_checkpoint(self) -> Path:
        if not (weights := self.temporary_directory / "seqnet.safetensors").exists():
            run_command("convert", self._require_path("checkpoint"), "--out", weights)
        return weights

    @property
    def _repeat_count(self) -> int:
        """The number of training steps, and of frames for the baseline."""
        return CPU_REPEATS if self.device == "cpu" else GPU_REPEATS

    def _bind_job(
        self, module: str, name: str, weights: Path, *arguments: object
    ) -> Callable[[], Measurement]:
        return partial(run_job, module, name, weights, self.device, *arguments)

    def _time_search(self, *arguments: object) -> Measurement:
        return run_command("search", *arguments, *BOX, "--device", self.device)

    def _time_baseline(self) -> Measurement:
        frames = self._list_jpegs("frames")[: self._repeat_count]
        return self._bind_job(
            "baseline", "time_inference", self._require_path("checkpoint"), *frames
        )()


def format_comparison(name: str, package: Measurement, baseline: Measurement) -> str:
    speed = baseline.median_seconds / package.median_seconds
    memory = package.peak_gib / baseline.peak_gib
    return f"{name}: {package}; {speed:.1f} times as fast, in {memory:.0%} of the memory"


def format_agreement(expected: list[Any], actual: list[Any]) -> str:
    """Compare each frame's (boxes, scores, embeddings) in `actual` with those in `expected`."""
    expected_count, cosines, shifts = 0, [], []
    for expected_frame, actual_frame in zip(expected, actual, strict=False):
        boxes, _, embeddings = map(np.array, actual_frame)
        for box, score, embedding in zip(*map(np.array, expected_frame), strict=True):
            if score < MIN_COMPARED_SCORE:
                continue
            expected_count += 1
            if len(boxes) and (iou := _compute_iou(box, boxes)).max() >= SAME_PERSON_IOU:
                cosines.append(embedding @ embeddings[iou.argmax()])
                shifts.append(abs(box - boxes[iou.argmax()]).max())
    return (
        f"{len(cosines)} of {expected_count} confident people, "
        f"median cosine {np.median(cosines):.5f}, "
        f"boxes within {np.median(shifts):.3f} px (median) and {max(shifts):.3f} px"
    )


def _compute_iou(box: Any, boxes: Any) -> Any:
    intersection = (
        (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    )
    return intersection / (
        (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - intersection
    )


def describe_hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    relevant_flags = {
        "avx2",
        "avx512f",
        "avx512_vnni",
        "avx_vnni",
        "avx512_bf16",
        "amx_int8",
        "asimddp",
    }
    flags = sorted(
        relevant_flags & set(cpu_info.get("flags", cpu_info.get("Features", "")).split())
    )
    name = cpu_info.get("model name", platform.machine())
    return f"{name}, {len(os.sched_getaffinity(0))} cores, with {', '.join(flags)}"


def main(rows: list[Row], /, *, inputs: Benchmark | None = None) -> None:
    """Time the baseline and this package alternately, on an idle Linux machine.

    Args:
        rows: What to measure.
    """
    benchmark = inputs or Benchmark()
    print(describe_hardware(), flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark.temporary_directory = Path(temporary_directory)
        os.environ["XDG_CACHE_HOME"] = f"{temporary_directory}/cache"
        for row in rows:
            print(f"\n{row}")
            for line in getattr(benchmark, f"measure_{row}")():
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    App(default_command=main, name="scripts/benchmark", result_action="return_none")()
