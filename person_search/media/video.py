"""Decoding and sampling video. Times are in seconds from the first frame."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import av
from av.video.frame import PictureType

from person_search.config.options import MAX_PIXELS
from person_search.errors import InputError
from person_search.media.demuxer import (
    CORRUPT_FLAG_LEAD,
    Demuxer,
    Gap,
    Packet,
    Segment,
    TimedPacket,
)
from person_search.media.display import DisplayGeometry, convert_to_display
from person_search.structures import ImageArray
from person_search.utils.logging import format_timestamp

TIME_EPSILON = 1e-3  # times closer than this are equal
SEEK_BACKOFF_SECONDS = 10
MAX_BUFFERED_PACKETS = 2000
CHECKPOINT_INTERVAL_SECONDS = 20
MAX_TIME_REGRESSION_SECONDS = 1
LAST_FRAME_SECONDS = 1  # how long the last frame counts as displayed


class VideoFrame(NamedTuple):
    """A decoded frame, which is converted to RGB only on demand."""

    time: float
    decoded: av.VideoFrame
    pixel_aspect_ratio: float

    @property
    def geometry(self) -> DisplayGeometry:
        return DisplayGeometry.from_frame(self.decoded, self.pixel_aspect_ratio)

    def to_rgb(self) -> ImageArray:
        """Return the pixels (H, W, 3) that a player displays."""
        geometry = self.geometry
        if math.prod(geometry.get_affine()[1]) > MAX_PIXELS:
            raise InputError(f"A video frame exceeds the limit of {MAX_PIXELS:,} pixels.")
        try:
            return convert_to_display(self.decoded, geometry)
        except av.FFmpegError as error:
            raise InputError(f"Cannot convert a video frame to RGB: {error.strerror}.") from error


def sample_video(path: Path, rate: float, after: float | None = None) -> Iterator[VideoFrame | Gap]:
    """Yield the first frame of each period of 1 / `rate` seconds, and the video's gaps.

    A gap is yielded again each time that it grows, always before the frames that it contains.

    Args:
        path: The video file.
        rate: Frames to sample per second.
        after: If given, sampling starts with the period after the one that contains this time.
    """

    def get_period(time: float) -> int:
        return math.floor((time + TIME_EPSILON) * rate)

    last_period = -1 if after is None else get_period(after)
    gaps: list[Gap] = []
    for item in _decode_from(path, after or 0):
        if isinstance(item, Gap):
            gaps = merge_gaps([*gaps, item])
        elif get_period(item.time) > last_period:
            last_period = get_period(item.time)
            yield from gaps
            yield item
            gaps = []
    yield from gaps


def read_video_frame(path: Path, time: float) -> VideoFrame:
    """Return the frame that is displayed at `time`."""
    if not 0 <= time < math.inf:
        raise InputError(f"Expected `time` >= 0 seconds, got `time={time:g}`.")
    displayed = None
    with closing(_decode_from(path, time)) as items:
        for frame in items:
            if isinstance(frame, VideoFrame):
                if frame.time > time + TIME_EPSILON:
                    return displayed or frame
                displayed = frame
    if displayed is None or time > displayed.time + LAST_FRAME_SECONDS:
        raise InputError(f"{path} ends before `time={time:g}`.")
    return displayed


def merge_gaps(gaps: Iterable[Gap]) -> list[Gap]:
    """Return the union of `gaps`, as disjoint gaps in order."""
    merged: list[Gap] = []
    for gap in sorted(gaps):
        if merged and gap.start <= merged[-1].end:
            merged[-1] = Gap(merged[-1].start, max(merged[-1].end, gap.end))
        else:
            merged.append(gap)
    return merged


def format_gap(gap: Gap) -> str:
    """Format a gap as a range of timestamps."""
    end = "the end" if math.isinf(gap.end) else format_timestamp(gap.end)
    return f"{format_timestamp(gap.start)} to {end}"


def _decode_from(path: Path, start: float) -> Generator[VideoFrame | Gap]:
    """Yield every frame and gap, beginning with a frame at or before `start`."""
    segment = yield from _decode_segment(path, Segment(), start)
    while segment:
        start_time = segment.start_time
        try:
            segment = yield from _decode_segment(path, segment, start)
        except InputError:
            yield Gap(start_time, math.inf)
            return


def _decode_segment(
    path: Path, segment: Segment, start: float
) -> Generator[VideoFrame | Gap, None, Segment | None]:
    """Yield the frames and gaps of one segment, and return the next segment."""
    status = path.stat()
    checkpoints = _get_checkpoints(path.absolute(), status.st_size, status.st_mtime_ns)
    # A seek lands too late in an open or damaged GOP, and fails if the index is damaged.
    backoff = start - SEEK_BACKOFF_SECONDS
    for target, may_seek in (start, True), (backoff, True), (backoff, False), (0, False):
        is_from_start = target <= segment.start_time
        earlier = [entry for entry in checkpoints.copy().values() if entry.start_time <= target]
        entry = max(earlier, default=segment) if may_seek and not is_from_start else segment
        try:
            demuxer = Demuxer(path, entry)
        except InputError:
            if entry == segment:
                raise
            continue
        with demuxer:
            try:
                is_positioned = is_from_start or (may_seek and demuxer.seek(target))
            except av.FFmpegError:
                continue
            packets = _record_checkpoints(demuxer, checkpoints)
            packets = packets if is_positioned else _skip_to(packets, target)
            items = _Decoder(demuxer, is_from_start=is_from_start).decode(packets)
            leading_items = []
            for item in items:
                leading_items.append(item)
                if isinstance(item, VideoFrame):
                    if not is_from_start and item.time > start + TIME_EPSILON:
                        break
                    yield from leading_items
                    yield from items
                    return demuxer.next_segment
        if is_from_start:
            break
    raise InputError(f"Cannot read the video {path}: it is damaged, and no frame can be decoded.")


@lru_cache(maxsize=256)
def _get_checkpoints(path: Path, size: int, modified: int) -> dict[int, Segment]:
    """Return the mutable table of known entry points into one version of a file."""
    return {}


def _record_checkpoints(demuxer: Demuxer, checkpoints: dict[int, Segment]) -> Iterator[TimedPacket]:
    """Yield the packets, and note keyframes from which a later read of a stream can start.

    A stream's clock may jump anywhere, so a time can otherwise be found only by a linear scan.
    """
    for timed in demuxer:
        packet = timed.packet
        is_entry_point = packet.is_keyframe and packet.pts is not None and not timed.is_corrupt
        if is_entry_point and demuxer.format_name == "mpegts" and packet.pos:
            entry = Segment(demuxer.segment.byte_offset + packet.pos, timed.time)
            checkpoints.setdefault(int(timed.time // CHECKPOINT_INTERVAL_SECONDS), entry)
        yield timed


def _skip_to(packets: Iterable[TimedPacket], time: float) -> Iterator[TimedPacket]:
    """Drop the packets before the last intact keyframe at or before `time`, without decoding."""
    remaining = iter(packets)
    buffered: list[TimedPacket] = []
    for timed in remaining:
        if timed.packet.is_keyframe and timed.time <= time and not timed.is_corrupt:
            buffered.clear()
        buffered.append(timed)
        if timed.time > time or len(buffered) > MAX_BUFFERED_PACKETS:
            break
    yield from buffered
    yield from remaining


class _Decoder:
    """Decodes packets to frames in display order, and tracks which frames damage affects.

    Frames depend on earlier ones, so a gap lasts from the last intact reference frame before the
    damage to the first intact keyframe after it. The frames in between are still yielded, with
    the decoder's error concealment.
    """

    def __init__(self, demuxer: Demuxer, *, is_from_start: bool) -> None:
        self._demuxer = demuxer
        self._codec = demuxer.stream.codec_context
        self._codec.thread_type = "AUTO"
        self._codec.copy_opaque = True  # each frame then holds the time of its own packet
        # The container's ratio overrides the bitstream's, which may change between recordings.
        container_ratio = demuxer.stream.sample_aspect_ratio
        is_override = container_ratio and container_ratio != self._codec.sample_aspect_ratio
        self._ratio_override = container_ratio if is_override else None
        self._frame_seconds = demuxer.frame_interval * demuxer.time_base
        self._pending_damage: deque[Gap] = deque()  # in packets whose frames are not out yet
        self._last_time = -math.inf
        # The time of the last I- or P-frame. After a seek it is None until the first frame.
        self._reference_time = demuxer.segment.start_time if is_from_start else None
        self._gap: Gap | None = None  # the open gap; its end is the earliest that it may close
        self._suspect_frame_count = 0  # frames that may have been decoded before an error

    def decode(self, packets: Iterable[TimedPacket]) -> Iterator[VideoFrame | Gap]:
        # A parser notices a loss only after it has passed on the packet that the loss cut short.
        recent_times: deque[float] = deque(maxlen=CORRUPT_FLAG_LEAD + 1)
        for timed in packets:
            recent_times.append(timed.time)
            if timed.is_corrupt or timed.follows_loss:
                end = timed.time + TIME_EPSILON if timed.is_corrupt else timed.time
                self._pending_damage.append(Gap(min(recent_times), end))
            timed.packet.opaque = timed.time
            yield from self._decode_packet(timed.packet)
        yield from self._decode_packet(None)
        undecoded_seconds = max(recent_times, default=0) - self._last_time
        has_undecoded_tail = undecoded_seconds > max(1, 4 * self._frame_seconds)
        declared_end, next_segment = self._demuxer.declared_end, self._demuxer.next_segment
        if self._gap or self._pending_damage or has_undecoded_tail or declared_end:
            start = self._gap.start if self._gap else self._reference_time or 0
            yield Gap(start, next_segment.start_time if next_segment else declared_end or math.inf)

    def _decode_packet(self, packet: Packet | None) -> Iterator[VideoFrame | Gap]:
        try:
            frames = self._demuxer.stream.decode(packet)
        except av.FFmpegError:
            frames = []
            self._open_gap()
            self._suspect_frame_count = self._demuxer.stream.video_delay
        start_time = self._demuxer.segment.start_time
        for frame in frames:
            if (timestamp := frame.dts if frame.pts is None else frame.pts) is not None:
                time = self._demuxer.get_time(timestamp)
            elif self._reference_time is not None:  # flushed from the reorder buffer
                time = round(max(start_time, self._last_time + self._frame_seconds), 6)
            else:
                continue
            if gap := self._update_gap(frame, max(time, start_time)):
                yield gap
            if time > self._last_time:
                self._last_time = time
                ratio = self._ratio_override or self._codec.sample_aspect_ratio or 1
                yield VideoFrame(max(time, start_time), frame, float(ratio))

    def _open_gap(self, min_end: float = -math.inf) -> None:
        if self._reference_time is None:  # errors before the seek point's first frame are expected
            return
        if self._demuxer.counts_frames and self._last_time >= 0:
            min_end = math.inf  # an unknown number of frames is lost, so all later times are early
        start, end = self._gap or (self._reference_time, min_end)
        self._gap = Gap(start, max(end, min_end))

    def _update_gap(self, frame: av.VideoFrame, time: float) -> Gap | None:
        """Return the gap that contains or ends at this frame, if there is one."""
        if self._reference_time is None:
            self._reference_time = time
        while self._pending_damage and self._pending_damage[0].start <= time:
            self._open_gap(self._pending_damage.popleft().end)
        if frame.is_corrupt:
            self._open_gap()
        if not self._gap and time < self._last_time - MAX_TIME_REGRESSION_SECONDS:
            # A corrupt timestamp has advanced the timeline, so all later times are late.
            self._gap = Gap(max(0, time - MAX_TIME_REGRESSION_SECONDS), math.inf)
        gap = self._gap
        is_intact_keyframe = frame.key_frame and not (frame.is_corrupt or self._suspect_frame_count)
        if gap and is_intact_keyframe and cast(float, frame.opaque or 0) >= gap.end:
            self._gap = None
        self._suspect_frame_count = max(0, self._suspect_frame_count - 1)
        if frame.pict_type != PictureType.B:
            self._reference_time = time
        return gap and Gap(gap.start, gap.end if gap.end == math.inf else max(time, gap.start))
