"""Reading a video's packets onto one increasing timeline, and detecting lost data."""

import io
import math
import mmap
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
from av.format import Flags as FormatFlags
from av.stream import Disposition

from person_search.config.options import MAX_PIXELS
from person_search.errors import InputError
from person_search.media.image import IMAGE_SUFFIXES

# FFmpeg gets an open file and no protocol, so a playlist cannot open another file or the network.
# Generated presentation timestamps are wrong for B-frames in AVI.
OPEN_OPTIONS = {"protocol_whitelist": "none", "fflags": "-genpts"}
MIN_PROBE_SCORE = 25  # FFmpeg itself warns of a misdetection below this
SEEKABLE_FORMATS = "asf", "avi", "flv", "matroska", "mov"
# Each of several concatenated files in these formats needs its own demuxer. A pattern in the
# header, long enough not to occur in compressed data, and its offset there locate them.
HEADER_SIGNATURES = {
    "asf": (re.compile(re.escape(bytes.fromhex("3026b2758e66cf11"))), 0),
    "avi": (re.compile(rb"AVI LIST"), 8),
    "flv": (re.compile(rb"FLV\x01.\x00\x00\x00\x09", re.DOTALL), 0),
    "matroska": (re.compile(rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01", re.DOTALL), 0),
    "mov": (re.compile(rb"ftyp(?<=\x00\x00\x00.ftyp)[ -~]{4}", re.DOTALL), 4),
}
# An unrecognised file with one of these suffixes is probably lost footage, and is reported as such.
MEDIA_SUFFIXES = IMAGE_SUFFIXES | {
    *(".264", ".265", ".3gp", ".asf", ".avi", ".avif", ".dav", ".flv", ".gif", ".h264", ".h265"),
    *(".heic", ".heif", ".hevc", ".jfif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"),
    *(".mpg", ".mts", ".ts", ".vob", ".webm", ".wmv"),
}
MIN_HEADER_BYTES = 64
MAX_CONSECUTIVE_READ_ERRORS = 1000
DEFAULT_FRAME_RATE = 25
# A step is a clock jump only if it exceeds both of these.
JITTER_FRAMES = 17
JITTER_SECONDS = 2
MAX_PAUSE_SECONDS = 10  # FFmpeg's own threshold for a discontinuity
MAX_DROPOUT_SECONDS = 3600
DURATION_TOLERANCE_SECONDS = 0.5
CORRUPT_FLAG_LEAD = 2  # MPEG-TS flags a packet up to this many before the discontinuity
# The most bytes that a container's own headers and padding occupy between two video packets,
# beside `PACKET_OVERHEAD_BYTES` for each packet of another stream.
MAX_OVERHEAD_BYTES = {"avi": 0, "flv": 64, "matroska": 64, "mpegts": 0}
DEFAULT_MAX_OVERHEAD_BYTES = 4096
PACKET_OVERHEAD_BYTES = 24
TS_SYNC_BYTE = 0x47
TS_PACKET_LAYOUTS = (188, 0), (192, 0), (192, 4), (204, 0)  # size, and offset of the sync byte
MAX_SYNC_CHECK_BYTES = 2**22
AVI_UNKNOWN_FRAME_COUNT = 2**30
AVI_CHUNK_HEADER_BYTES = 8
# These codecs escape zero bytes, so a run of them inside a packet is an unwritten disk sector.
ESCAPED_CODECS = "h264", "hevc"
ZERO_RUN = bytes(256)

type Packet = av.Packet[Any]


class NotMediaError(InputError):
    """The file is not footage, as opposed to footage that cannot be decoded."""


class Gap(NamedTuple):
    """The seconds between which a video's frames are missing or unreliable.

    `end` is infinite if the gap extends to the end of the file.
    """

    start: float
    end: float


class Segment(NamedTuple):
    """A position from which a file can be demuxed on its own, and its time on the timeline.

    That is the start of one of several concatenated files or, in a stream, any keyframe.
    """

    byte_offset: int = 0
    start_time: float = 0


@dataclass(slots=True)
class TimedPacket:
    """A video packet whose timestamps have been rewritten to count from the segment's start.

    Attributes:
        packet: The packet.
        time: Its presentation time on the timeline. It is an estimate if the container has none.
        is_corrupt: Whether its own data is damaged.
        follows_loss: Whether packets are missing before it.
    """

    packet: Packet
    time: float
    is_corrupt: bool = False
    follows_loss: bool = False


class Demuxer:
    """An open video file. Iterating over it yields the `TimedPacket`s of its first video stream.

    Timestamps, steps and intervals are integers in units of `time_base` seconds.

    Attributes:
        stream: The video stream.
        stream_count: The number of video streams in the file.
        format_name: FFmpeg's short name of the container format.
        has_discontinuities: Whether the format permits clock jumps, as MPEG-TS does.
        frame_interval: The nominal duration of a frame.
        counts_frames: Whether times currently come from a frame count, which a loss makes wrong.
        declared_end: After iteration, the time at which a truncated file should have ended.
        next_segment: After iteration, the container file that is appended to this one, if any.
    """

    def __init__(self, path: Path, segment: Segment | None = None) -> None:
        self.path = path
        self.segment = segment or Segment()
        with ExitStack() as stack:
            self._file = stack.enter_context(_OffsetFile(path, self.segment.byte_offset))
            try:
                self._container = stack.enter_context(
                    av.open(self._file, "r", options=OPEN_OPTIONS)
                )
            except av.FFmpegError as error:
                raise self._diagnose_open_failure() from error
            self._select_stream()
            self._resources = stack.pop_all()
        self.format_name = self._container.format.name.partition(",")[0]
        flags = self._container.format.flags
        self.has_discontinuities = bool(flags & FormatFlags.ts_discont.value)
        self._is_elementary = bool(flags & FormatFlags.no_timestamps.value)
        self.counts_frames = self._is_elementary
        self.declared_end: float | None = None
        self.next_segment: Segment | None = None
        self.time_base = float(self.stream.time_base)
        frame_rate = float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.frame_interval = max(1, round(1 / frame_rate / self.time_base))
        # A frame without a presentation timestamp is displayed this long after it is decoded.
        self._reorder_delay = self.stream.video_delay * self.frame_interval
        self._avi_timestamps = {
            entry.pos + AVI_CHUNK_HEADER_BYTES: entry.timestamp
            for entry in (self.stream.index_entries if self.format_name == "avi" else ())
        }
        self._origin: int | None = None  # the first frame's timestamp
        self._end_seconds = 0.0  # of any stream, on the container's clock
        self._end_position = 0  # of any stream's packets, in bytes
        self._video_end_position = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @property
    def duration(self) -> float:
        """The container's duration in seconds, or 0 if it states none."""
        return (self._container.duration or 0) / av.time_base

    def get_time(self, timestamp: int) -> float:
        """Return the time on the timeline of a rewritten timestamp."""
        return round(self.segment.start_time + timestamp * self.time_base, 6)

    def seek(self, time: float) -> bool:
        """Seek to a keyframe near `time`, and return whether the container allows that.

        In the other formats a time follows only from all the packets before it.
        """
        seconds = time - self.segment.start_time
        # Without a stored index, FFmpeg lists only the chunks that it has read so far.
        last_indexed = max(self._avi_timestamps.values(), default=0) * self.time_base
        has_index = self.format_name != "avi" or seconds <= last_indexed
        is_seekable = self.format_name in SEEKABLE_FORMATS and has_index
        if not (is_seekable and 0 < seconds <= self.duration):
            return False
        next(iter(self), None)  # sets the origin
        timestamp = (self._origin or 0) + int(seconds / self.time_base)
        self._container.seek(timestamp, stream=self.stream)
        return True

    def __iter__(self) -> Iterator[TimedPacket]:
        packets = self._read_video_packets()
        queue: deque[TimedPacket] = deque()
        # `offset` maps the container's clock to the timeline, on which the other two lie.
        offset = latest_pts = previous_dts = byte_count = 0
        for (packet, lost_bytes), (following, _) in pairwise(chain(packets, [(None, 0)])):
            assert packet
            timed = TimedPacket(packet, 0, packet.is_corrupt or self._has_zero_run(packet))
            if self._origin is None:
                self._origin = self._get_origin(packet)
                timed.follows_loss = not packet.is_keyframe
            pts = self._get_timestamp(packet)
            dts = pts if packet.dts is None else packet.dts
            interval = max(packet.duration or 0, self.frame_interval)
            pts_step, dts_step = pts + offset - latest_pts, dts + offset - previous_dts
            if self.format_name == "matroska":  # it stores no decoding timestamps
                dts_step = pts_step if packet.is_keyframe else max(0, pts_step)
            is_continuous = bool(queue) and not packet.is_discard  # hidden by an edit list
            if not queue:
                offset, latest_pts = -self._origin, pts - self._origin
            elif is_continuous and self._is_clock_jump(packet, pts_step, dts_step, interval):
                byte_rate = byte_count / max(1, latest_pts)
                if following and self._is_outlier(pts, following, latest_pts - offset):
                    pts, dts = latest_pts + interval - offset, previous_dts + interval - offset
                    packet.pts, timed.is_corrupt, is_continuous = None, True, False
                elif not self._is_dropout(packet, pts_step, lost_bytes, byte_rate):
                    offset = latest_pts + interval - pts  # another recording starts here
                    is_continuous, timed.follows_loss = False, not packet.is_keyframe
                    for earlier in queue:  # its continuity counter restarts too
                        earlier.is_corrupt &= not earlier.packet.is_corrupt
            if is_continuous:
                is_flagged = any(earlier.packet.is_corrupt for earlier in queue)
                frame_count = dts_step / interval
                timed.follows_loss = self._is_loss(packet, frame_count, lost_bytes, is_flagged)
            packet.pts = None if packet.pts is None else packet.pts + offset
            packet.dts = previous_dts = dts + offset
            timed.time = self.get_time(pts + offset)
            if not packet.is_discard:
                latest_pts = max(latest_pts, pts + offset)
            byte_count += packet.size
            queue.append(timed)
            if len(queue) > CORRUPT_FLAG_LEAD:
                yield queue.popleft()
        yield from queue
        seconds = max(1, latest_pts * self.time_base)
        self.declared_end = self._find_declared_end(byte_count / seconds)
        if byte_offset := self._find_header(self._container.size or 0):
            end_time = self.get_time(latest_pts + self.frame_interval)
            self.next_segment = Segment(byte_offset, end_time)

    def _diagnose_open_failure(self) -> InputError:
        self._file.seek(0)
        header = self._file.read(32)
        if any(pattern.match(header, offset) for pattern, offset in HEADER_SIGNATURES.values()):
            return InputError(
                f"Cannot read the video {self.path}: its header or index is damaged or missing, "
                "as when a recording is interrupted."
            )
        error_type = InputError if self.path.suffix.lower() in MEDIA_SUFFIXES else NotMediaError
        return error_type(f"Cannot read {self.path}: it is not in a known image or video format.")

    def _select_stream(self) -> None:
        is_drawing = self._container.format.name == "svg_pipe"
        if self._container.probe_score < MIN_PROBE_SCORE or is_drawing:
            raise self._diagnose_open_failure()
        streams = [
            stream
            for stream in self._container.streams.video
            if not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise NotMediaError(f"{self.path} has no video stream.")
        self.stream, self.stream_count = streams[0], len(streams)
        if self.stream.codec_context is None or not self.stream.time_base:
            raise InputError(f"Cannot read {self.path}: its codec is not supported.")
        if self.stream.codec_context.width * self.stream.codec_context.height > MAX_PIXELS:
            raise InputError(f"The frames of {self.path} have over {MAX_PIXELS:,} pixels.")

    def _read_video_packets(self) -> Iterator[tuple[Packet, int]]:
        """Yield each video packet, and the number of bytes before it that belong to no packet."""
        next_dts = avi_correction = previous_position = other_bytes = 0
        for packet in self._read_packets():
            if packet.stream_index != self.stream.index:
                other_bytes += packet.size + PACKET_OVERHEAD_BYTES
                self._record_end(packet)
                continue
            position, lost_bytes = packet.pos or self._video_end_position, 0
            if previous_position and packet.pos:
                lost_bytes = self._count_lost_bytes(previous_position, position, other_bytes)
                if lost_bytes > MIN_HEADER_BYTES and self._find_header(position):
                    return
            if self.format_name == "avi" and packet.dts is not None:
                # FFmpeg counts the chunks that it reads, whereas the index also lists lost ones.
                indexed_dts = self._avi_timestamps.get(position)
                self.counts_frames = indexed_dts is None
                if indexed_dts is not None:
                    lost_bytes *= indexed_dts - packet.dts != avi_correction
                    avi_correction = indexed_dts - packet.dts
                packet.pts, packet.dts = None, packet.dts + avi_correction
            if self._is_elementary or (packet.pts, packet.dts) == (None, None):
                packet.pts, packet.dts = None, next_dts
            if packet.dts is not None:
                next_dts = packet.dts + (packet.duration or self.frame_interval)
            if packet.pos:
                previous_position, other_bytes = position, 0
            self._video_end_position = position + packet.size
            self._record_end(packet)
            yield packet, lost_bytes

    def _count_lost_bytes(self, previous_position: int, position: int, other_bytes: int) -> int:
        lost_bytes = position - self._video_end_position - other_bytes
        if self.format_name != "mpegts":
            return lost_bytes
        # Tables and padding have no size limit, but all of a transport stream has sync bytes.
        size = min(max(0, position - previous_position), MAX_SYNC_CHECK_BYTES)
        content = os.pread(self._file.fileno(), size, self.segment.byte_offset + previous_position)
        is_intact = any(
            set(content[offset::stride]) <= {TS_SYNC_BYTE} for stride, offset in TS_PACKET_LAYOUTS
        )
        return 0 if is_intact else max(1, lost_bytes)

    def _record_end(self, packet: Packet) -> None:
        end_position = (packet.pos or 0) + packet.size
        self._end_position = max(self._end_position, self._video_end_position, end_position)
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None and packet.time_base:
            end_seconds = (timestamp + (packet.duration or 0)) * float(packet.time_base)
            self._end_seconds = max(self._end_seconds, end_seconds)

    def _read_packets(self) -> Iterator[Packet]:
        """Yield the packets of all streams, and continue after read errors."""
        error_count = 0
        while error_count < MAX_CONSECUTIVE_READ_ERRORS:
            try:
                for packet in self._container.demux():
                    if packet.size:
                        error_count = 0
                        yield packet
                return
            except av.FFmpegError:
                error_count += 1

    def _get_timestamp(self, packet: Packet) -> int:
        return (packet.dts or 0) + self._reorder_delay if packet.pts is None else packet.pts

    def _get_origin(self, first_packet: Packet) -> int:
        """Return the timestamp at which the segment starts. An edit list may hide frames before."""
        start = self.stream.start_time
        if first_packet.pts is None or start is None or self.has_discontinuities:
            return self._get_timestamp(first_packet)
        return start

    def _has_zero_run(self, packet: Packet) -> bool:
        if self.stream.codec_context.name not in ESCAPED_CODECS:
            return False
        # Formats with start codes permit zero padding after a packet's data.
        is_padded = self.has_discontinuities or self._is_elementary or self.format_name == "avi"
        return ZERO_RUN in (bytes(packet).rstrip(b"\0") if is_padded else bytes(packet))

    def _is_clock_jump(self, packet: Packet, pts_step: int, dts_step: int, interval: int) -> bool:
        """Return whether the clock jumps at `packet`. Frame reordering moves only one timestamp."""
        tolerance = max(JITTER_SECONDS / self.time_base, JITTER_FRAMES * interval)
        if pts_step > 0:
            max_step = max(MAX_PAUSE_SECONDS / self.time_base, tolerance)
            return self.has_discontinuities and min(pts_step, dts_step) > max_step
        # A keyframe is displayed after every frame that precedes it in the file.
        if packet.is_keyframe and packet.pts is not None:
            return -pts_step > interval / 2
        return -max(pts_step, dts_step) > tolerance

    def _is_outlier(self, timestamp: int, following: Packet, latest: int) -> bool:
        """Return whether the `following` packet continues from `latest`, not from `timestamp`."""
        next_timestamp = self._get_timestamp(following)
        is_far = abs(timestamp - latest) * self.time_base > JITTER_SECONDS
        return is_far and 4 * abs(next_timestamp - latest) < abs(next_timestamp - timestamp)

    def _is_dropout(self, packet: Packet, step: int, lost_bytes: int, byte_rate: float) -> bool:
        """Return whether a clock jump is lost data within a recording, and not the next one."""
        is_mid_gop = not packet.is_keyframe and step * self.time_base < MAX_DROPOUT_SECONDS
        return step > 0 and (is_mid_gop or lost_bytes > 0.1 * byte_rate * step)

    def _is_loss(
        self, packet: Packet, frame_count: float, lost_bytes: int, is_flagged: bool
    ) -> bool:
        """Return whether packets are missing before `packet`, `frame_count` frames after the last.

        A long step alone may be a variable frame rate, and unexplained bytes alone may be padding.
        """
        if self.counts_frames:
            return lost_bytes > DEFAULT_MAX_OVERHEAD_BYTES
        seconds = frame_count * self.frame_interval * self.time_base
        if self.has_discontinuities and frame_count > 4 and seconds > JITTER_SECONDS:
            is_flagged |= packet.is_keyframe or seconds > MAX_PAUSE_SECONDS
        max_overhead = MAX_OVERHEAD_BYTES.get(self.format_name, DEFAULT_MAX_OVERHEAD_BYTES)
        return frame_count > 1.5 and (is_flagged or lost_bytes > max_overhead)

    def _find_declared_end(self, bytes_per_second: float) -> float | None:
        if self.has_discontinuities:  # these formats state no duration
            tail_bytes = (self._container.size or 0) - self._end_position
            return math.inf if tail_bytes > DEFAULT_MAX_OVERHEAD_BYTES + bytes_per_second else None
        if self._container.duration_estimation_method != "stream":
            return None
        duration = self.duration
        if self.format_name == "avi":  # FFmpeg scales a truncated AVI's duration by its size
            duration = self.stream.frames % AVI_UNKNOWN_FRAME_COUNT * self.time_base
        margin = (self._reorder_delay + self.frame_interval) * self.time_base
        is_truncated = duration > self._end_seconds + margin + DURATION_TOLERANCE_SECONDS
        return self.segment.start_time + duration if is_truncated else None

    def _find_header(self, end: int) -> int | None:
        """Return the file offset of a header between the last video packet and position `end`."""
        if self.format_name not in HEADER_SIGNATURES or not self._video_end_position:
            return None
        pattern, pattern_offset = HEADER_SIGNATURES[self.format_name]
        base = self.segment.byte_offset
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            match = pattern.search(content, base + self._video_end_position, base + end)
            return match.start() - pattern_offset if match else None


class _OffsetFile(io.FileIO):
    """The bytes of a file from `offset` on, under no name, so that only content is probed."""

    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(path)
        self.name = ""
        self._offset = super().seek(offset)

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_SET:
            position += self._offset
        try:
            return super().seek(position, whence) - self._offset
        except OSError:  # a damaged header can name any position; FFmpeg expects an error code
            return -1

    def tell(self) -> int:
        return super().tell() - self._offset
