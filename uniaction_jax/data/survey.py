"""Checks every row of a dataset, and lists the samples that it will give, before any encoding."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from uniaction_jax.actions import Family
from uniaction_jax.actions.elements import check_count
from uniaction_jax.data import files
from uniaction_jax.data.cache import check_family, name_code, stored_elements
from uniaction_jax.data.episodes import Episode, Recording
from uniaction_jax.data.readers import Reader, reader_for
from uniaction_jax.data.sources import Stream, all_rows
from uniaction_jax.data.videos import VideoInfo, probe
from uniaction_jax.model.config import Clip
from uniaction_jax.progress import track
from uniaction_jax.tables import Row

SPLIT_NAMES = {"": -1, "train": 0} | dict.fromkeys(("held_out", "val", "validation", "test"), 1)
# How a row's files looked: the video's size, and the action file's size, time and content.
STAMP = np.dtype([("video", "<i8"), ("size", "<i8"), ("time", "<i8"), ("content", "<u4")])


class Window(NamedTuple):
    start: int  # in the episode's frames
    frame: int  # the same, in the video's
    timestamp: int | None
    elements: int
    identities: dict[str, int]  # of each family that acts
    content: str


class Checked(NamedTuple):
    """A usable row."""

    stream: int
    line: int
    prompt: str
    episode: int
    split: int
    stamp: tuple[int, int, int, int]
    video: VideoInfo
    windows: list[Window]


@dataclasses.dataclass
class Dataset:
    """Streams, and the clips to make of them."""

    streams: Sequence[Stream]
    clip: Clip
    fps: float
    readers: dict[str, Reader] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.readers = {stream.name: reader_for(stream) for stream in self.streams}

    def episode(self, stream: Stream, row: Row, video: VideoInfo) -> Episode:
        return self.readers[stream.name](Recording(stream, row, video, self.clip, self.fps))

    def survey(self, families: Sequence[Family] | None) -> list[Checked]:
        """Hosts share the rows, and each learns of all. With no `families`, any is accepted."""
        hosts, host = jax.process_count(), jax.process_index()
        total = sum(1 for _ in all_rows(self.streams))
        mine = itertools.islice(all_rows(self.streams), host, None, hosts)

        def check(item: tuple[Stream, Row]) -> Checked | str:
            try:
                return self._check(*item, families)
            except (ValueError, OSError) as error:
                return problem(*item, error)

        results = files.in_threads(check, mine, group=8)
        shares = from_every_host(list(track(results, "Checking", len(range(host, total, hosts)))))
        rows = [shares[number % hosts][number // hosts] for number in range(total)]
        problems = [row for row in rows if isinstance(row, str)]
        files.refuse_bad_samples(problems, "Mend or remove their rows:")
        return [
            Checked(
                *facts, tuple(stamp), VideoInfo(n, fps, tuple(size)), [*map(Window._make, cuts)]
            )
            for *facts, stamp, (n, fps, size), cuts in rows
        ]

    def _check(self, stream: Stream, row: Row, families: Sequence[Family] | None) -> Checked:
        prompt, split = row["prompt"] or "", str(row.get("split") or "").lower()
        if not isinstance(prompt, str):
            raise ValueError(f"The prompt is {prompt!r}, not text.")
        if split not in SPLIT_NAMES:
            raise ValueError(f"The split is {split!r}. Write train or held_out, or nothing.")
        if not row["video"]:
            raise ValueError("The row names no video.")
        sizes, action = stamp(stream, row), stream.action_file(row)
        for path, size in ((stream.video_file(row), sizes[0]), (action, sizes[1])):
            if size < 0:
                raise FileNotFoundError(f"{path} does not exist.")
        video, timestamps = probe(stream.video_file(row))
        episode, windows, length = self.episode(stream, row, video), [], self.clip.num_frames
        # By default, each window starts on the last frame of the one before.
        for start in range(0, len(episode.frames) - length + 1, stream.stride or length - 1):
            frames, condition, box = episode.window(start, length)
            identities = {track.family: track.uv.shape[1] for track in condition.tracks}
            for name, count in identities.items() if families is not None else ():
                check_family(name, count, families or ())
            elements, first = stored_elements(condition), int(frames[0])
            check_count(len(elements))
            content = files.digest(row["video"], sizes[0], frames.tolist(), box, elements.tobytes())
            timestamp = timestamps[first] if timestamps else None
            windows.append(Window(start, first, timestamp, len(elements), identities, content))
        facts = self.streams.index(stream), row.line, prompt
        name = name_code(str(row.get("episode") or row["video"]))
        return Checked(
            *facts, name, SPLIT_NAMES[split], (*sizes, content_code(action)), video, windows
        )


def problem(stream: Stream, row: Row, error: Exception) -> str:
    return f"{stream.table}, row {row.line} ({row['video']}): {error}"


def stamp(stream: Stream, row: Row) -> tuple[int, int, int]:
    action = stream.action_file(row)
    video_size, _ = files.size_and_time(stream.video_file(row))
    return video_size, *(files.size_and_time(action) if action else (0, 0))


def content_code(path: str) -> int:
    return name_code(files.file_digest(path)) if path else 0


def changed_files(streams: Sequence[Stream], stamps: np.ndarray) -> Iterator[str]:
    """A video has changed if its size has. An action file is read again if it was touched."""

    def changed(item: tuple[tuple[Stream, Row], np.void]) -> str:
        (stream, row), before = item[0], item[1].item()
        video, size, time = stamp(stream, row)
        if video != before[0]:
            return stream.video_file(row) or str(stream.table)
        action = stream.action_file(row)
        same = size == before[1] and (time == before[2] or content_code(action) == before[3])
        return "" if same else action

    rows = zip(all_rows(streams), stamps, strict=True)
    local = all(files.is_local(stream.root) for stream in streams)
    return filter(None, map(changed, rows) if local else files.in_threads(changed, rows, group=8))


def from_every_host(value: Any) -> list[Any]:
    """Each host's JSON-like value. It also waits for them all."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.array(len(text))).max()
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(text.tobytes()) for text in texts]
