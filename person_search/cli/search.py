"""The commands demo, search, detect, index, remove, adapt and serve.

Footage paths are parsed as strings, because `Path("")` would silently mean the working directory.
"""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import person_search
from person_search.cli.options import (
    DEFAULT_FILTER,
    DEFAULT_MODEL,
    FilterOptions,
    Json,
    MinScore,
    ModelOptions,
    Rate,
)
from person_search.cli.output import print_json, print_json_list, print_table
from person_search.config.options import (
    ADAPT_MINUTES,
    DEMO_DIRECTORY,
    EVERY_FRAME_RATE,
    HOST,
    MIN_SCORE,
    PORT,
)
from person_search.errors import InputError
from person_search.utils.file_io import check_output
from person_search.utils.logging import format_box, format_count, logger

Paths = Annotated[list[str], Parameter(json_list=False)]
# A box may start left of its frame, and so with a minus sign.
BOX_PARAMETER = Parameter(allow_leading_hyphen=True, json_list=False)
EXAMPLE_PATTERN = re.compile(r"(?P<box>[^@:]*)(@(?P<time>\d*\.?\d+))?(:(?P<file>.+))?")


def demo(
    footage: Path | None = None,
    /,
    *,
    out: Path = DEMO_DIRECTORY,
    model: ModelOptions = DEFAULT_MODEL,
) -> None:
    """Select a clearly visible person, search for them, and write a page of matches.

    Args:
        footage: A directory or a video. Without one, synthetic scenes are searched.
        out: The directory for the page.
    """
    _print_matches(person_search.demo(footage, out, model.load()))


def search(
    query: Path,
    gallery: Paths,
    /,
    *,
    box: Annotated[str | None, BOX_PARAMETER] = None,
    person: int | None = None,
    time: float | None = None,
    also: Annotated[list[str] | None, BOX_PARAMETER] = None,
    top: int = 10,
    context: bool = False,
    html: Path | None = None,
    csv: Path | None = None,
    min_score: float | None = None,
    rate: Rate = None,
    as_json: Json = False,
    where: FilterOptions = DEFAULT_FILTER,
    model: ModelOptions = DEFAULT_MODEL,
) -> None:
    """Find one person in images, videos and directories, or in an index.

    Args:
        query: An image or a video that contains the person.
        gallery: Images, videos and directories to search, or one index.
        box: The person's corners in the query, as X1,Y1,X2,Y2 in pixels.
        person: Instead of a box, the person's number in the output of `detect`.
        time: The query frame's time in seconds, if the query is a video.
        also: Another view of the person, as `X1,Y1,X2,Y2[@SECONDS][:FILE]`. May be repeated.
        top: The number of matches.
        context: Re-score with the other people in the query (CBGM).
        html: Write a page of the matches to this file.
        csv: Write a table of the matches to this file.
        min_score: The detection score threshold. The default is 0.5, or the index's.
    """
    from person_search.api.results import REPORT_SIGNATURES  # too slow to import for --help

    corners = None if box is None else _parse_box(box)
    examples = [_parse_example(text, query) for text in also or ()]
    reports = {kind: path for kind, path in (("html", html), ("csv", csv)) if path}
    for kind, path in reports.items():
        if path.suffix.lower() not in (f".{kind}", f".{kind[:3]}"):
            raise InputError(f"Expected --{kind} to end in .{kind}, got {path}.")
        check_output(path, REPORT_SIGNATURES[kind], [query, *map(Path, gallery)])
    matches = model.load(Path(gallery[0])).search(
        query,
        gallery,
        box=corners,
        person=person,
        time=time,
        also=examples,
        top=top,
        min_score=min_score,
        context=context,
        rate=rate,
        where=where,
    )
    for path in reports.values():
        matches.save(path)
        logger.info("Wrote %s.", path)
    if as_json:
        print_json(matches.to_dict())
        logger.info("%s", matches.verdict)
    else:
        _print_matches(matches)


def detect(
    paths: Paths,
    /,
    *,
    min_score: MinScore = MIN_SCORE,
    rate: Rate = None,
    draw: Path | None = None,
    out: Path | None = None,
    annotations: Path | None = None,
    as_json: Json = False,
    model: ModelOptions = DEFAULT_MODEL,
) -> None:
    """List the people in images, videos and directories.

    Args:
        paths: Images, videos and directories.
        draw: Write the first frame, with its people numbered, to this image file.
        out: Instead of printing, write COCO results to a .json file, or MOTChallenge text of one
            sequence to a .txt file. For the latter, every frame of a video is read by default.
        annotations: A COCO file whose image and category ids the COCO results should use.
    """
    if out and as_json:
        raise InputError("`out` replaces the printed output. Leave out `as_json`.")
    if annotations and not out:
        raise InputError("`annotations` applies to COCO results. Name a .json file as `out`.")
    is_mot = out is not None and out.suffix.lower() == ".txt"
    sampling_rate = EVERY_FRAME_RATE if is_mot and rate is None else rate
    frames = model.load().detect(paths, min_score, sampling_rate)
    if draw and (first := next(frames, None)):
        _draw_detections(first, draw, paths)
        frames = chain([first], frames)
    if out:
        person_search.save_detections(frames, out, annotations=annotations, rate=rate)
        logger.info("Wrote %s.", out)
    elif as_json:
        print_json_list(frame.to_dict() for frame in frames)
    elif rows := [row for frame in frames for row in _get_detection_rows(frame)]:
        print_table(rows)
    else:
        print("Found nobody.")


def index(
    paths: Paths,
    /,
    *,
    out: Path,
    rate: Rate = None,
    min_score: float | None = None,
    as_json: Json = False,
    model: ModelOptions = DEFAULT_MODEL,
) -> None:
    """Store the people in footage for fast searches. Run it again to update the index.

    Args:
        paths: Images, videos and directories.
        out: The index's directory.
        min_score: The detection score threshold. The default is 0.5.
    """
    totals = person_search.index(paths, out, model.load(out), rate=rate, min_score=min_score)
    if as_json:
        print_json(totals)
    else:
        print("{people} people in {frames} frames of {sources} files.".format(**totals))


def remove(index: Path, paths: Paths, /) -> None:
    """Erase files from an index. The footage is not touched.

    Args:
        index: The index's directory.
        paths: Indexed files, or directories through which files were indexed.
    """
    erased_paths = person_search.remove(index, paths)
    logger.info("Erased %s from %s.", format_count(len(erased_paths), "file"), index)


def adapt(
    index: Path,
    /,
    *,
    out: Path,
    max_minutes: float = ADAPT_MINUTES,
    as_json: Json = False,
) -> None:
    """Adapt an index's model to its video, without labels.

    Args:
        index: The index's directory.
        out: The weights file to write.
        max_minutes: The time after which no more tracks are read.
    """
    report = person_search.adapt(index, out, max_minutes=max_minutes)
    if as_json:
        print_json(report)
        return
    print("Held-out average precision: {before:.1%} before, {after:.1%} after.".format(**report))
    if report["adapted"]:
        print(f"Wrote the adapted model to {out}. Make a new index with --model {out} to use it.")
    else:
        print(f"Adaptation did not help, so {out} holds the starting weights.")


def serve(
    index: Path,
    /,
    *,
    host: str = HOST,
    port: int = PORT,
    no_browser: bool = False,
    model: ModelOptions = DEFAULT_MODEL,
) -> None:
    """Serve a page on which to browse an index and click on a person to find them.

    Args:
        index: The index's directory.
        host: The address to listen on. Every request needs the token in the printed URL.
        port: The port to listen on. 0 selects a free one.
        no_browser: Only print the URL.
    """
    person_search.serve(index, model.load(index), host=host, port=port, browser=not no_browser)


def _parse_box(text: str) -> list[float]:
    try:
        return [float(coordinate) for coordinate in text.split(",")]
    except ValueError:
        raise InputError(f"Expected four numbers X1,Y1,X2,Y2 in pixels, got {text}.") from None


def _parse_example(text: str, query: Path) -> person_search.Example:
    if not (fields := EXAMPLE_PATTERN.fullmatch(text)):
        raise InputError(f"Expected --also X1,Y1,X2,Y2[@SECONDS][:FILE], got {text}.")
    time = float(fields["time"]) if fields["time"] else None
    return person_search.Example(fields["file"] or query, _parse_box(fields["box"]), time)


def _print_matches(matches: person_search.Matches) -> None:
    rows = [
        {
            "rank": rank,
            "likely": {None: None, True: "yes", False: "no"}[match.likely],
            "similarity": match.similarity,
            "score": match.score,
            "box": format_box(match.box),
            "time": match.time,
            "start": match.start,
            "end": match.end,
            "stale": match.stale,
            "source": match.source,
        }
        for rank, match in enumerate(matches, start=1)
    ]
    if rows:
        print_table(rows)
    print(matches.verdict)


def _draw_detections(frame: person_search.Detections, path: Path, inputs: list[str]) -> None:
    from person_search.media.frame_source import read_frame  # too slow to import for --help
    from person_search.media.image import write_report_image
    from person_search.visualization.drawing import draw_numbered_boxes

    image = draw_numbered_boxes(read_frame(frame.source, frame.time), frame.people.boxes)
    write_report_image(path, image, map(Path, inputs))
    logger.info("Wrote %s.", path)


def _get_detection_rows(frame: person_search.Detections) -> list[dict[str, object]]:
    people = zip(frame.people.scores.tolist(), frame.people.boxes, strict=True)
    return [
        {
            "person": number,
            "score": score,
            "box": format_box(box),
            "time": frame.time,
            "source": frame.source,
        }
        for number, (score, box) in enumerate(people, start=1)
    ]
