"""Recordings: videos, or folders of frames or videos. Which frames are used, and which frames pair up in time."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from project.data.decode import encode_jpeg
from project.data.formats import video
from project.data.scan import Listing, is_video
from project.data.store.pack import Pack
from project.data.store.packing import Item, Place, Source

_FRAME_QUALITY = 95


def looks_like_recordings(listing: Listing) -> bool:
    """Whether most files are videos or frames: `frame_0001.png`, or beside videos any numbered image."""
    videos = frames = numbered = 0
    for name in listing:
        stem = name[name.rfind("/") + 1 : name.rfind(".")].lower()
        videos += is_video(name)
        frames += "frame" in stem and stem[-1].isdigit()
        numbered += stem.isdigit()
    return 2 * (videos + frames + (numbered if videos else 0)) >= len(listing)


def photos_of(listing: Listing) -> set[str]:
    """The images that are neither a recording's frames nor a video's thumbnail."""
    videos = {os.path.splitext(name)[0] for name in listing if is_video(name)}
    folders: dict[str, list[str]] = defaultdict(list)
    for name in listing:
        stem = os.path.splitext(name)[0]
        if stem not in videos and not re.search(r"(frame[^/]*\d|(^|/)\d+)$", stem.lower()):
            folders[name.rpartition("/")[0]].append(name)
    with_video = {recording_of(name) for name in videos if "/" in name}
    return {
        name for at, names in folders.items() if len(names) > 1 or recording_of(at) not in with_video for name in names
    }


def recording_of(clip: str) -> str:
    """A clip is a video or a folder of frames. It belongs to the entry of the root that holds it."""
    return clip.partition("/")[0]


def find_clips(listing: Listing) -> dict[str, list[str]]:
    """Each clip's files, frames in the order of their numbers. Where a video's frames are extracted, those are used."""
    folders: dict[str, list[str]] = defaultdict(list)
    videos: dict[str, list[str]] = defaultdict(list)
    for name in listing:
        (videos[recording_of(name)] if is_video(name) else folders[name.rpartition("/")[0]]).append(name)
    loose_videos = any("/" not in name for names in videos.values() for name in names)
    clips = {
        folder: sorted(names, key=_natural)
        for folder, names in folders.items()
        # One image beside a video is its thumbnail.
        if not (len(names) == 1 and recording_of(folder) in videos) and (folder or not loose_videos)
    }
    extracted = set(map(recording_of, clips))
    return clips | {name: [name] for recording, names in videos.items() if recording not in extracted for name in names}


def _natural(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", PurePosixPath(name).stem))]


def frame_source(listing: Listing, fps: float, interval: float, gap: float | None, mixed: bool = False) -> Source:
    """One frame every `interval` seconds of each clip and, with a `gap`, the frames that much later.

    In a `mixed` folder, each file is a clip of its own.
    """
    clips = {name: [name] for name in listing} if mixed else find_clips(listing)

    def frames(files: list[str]) -> Iterator[Item]:
        if is_video(files[0]):
            for time, pixels in video.frames(listing.root / files[0]):
                yield Item(files[0], partial(_encoded, pixels), time=time)
        else:
            for number, name in enumerate(files):
                yield Item(name, Place(os.path.join(listing.root, name)), time=number / fps)

    def items() -> Iterator[Item]:
        for clip, files in sorted(clips.items()):
            is_anchor = video.Ticks(interval)
            due: list[float] = []  # the times from which earlier anchors want a partner
            for item in frames(files):
                is_partner = any(time <= item.time for time in due)
                due = [time for time in due if time > item.time]
                if (anchor := is_anchor(item.time)) and gap:
                    due.append(item.time + gap - video.TIME_SLACK)
                if anchor or is_partner:
                    yield item._replace(group=clip)

    has_video = any(is_video(files[0]) for files in clips.values())
    variant = ("mixed" if mixed else "frames", fps, interval, gap)
    return Source(listing.root, variant, listing.fingerprint, listing.size, None, items, placed=not has_video)


def _encoded(pixels: Callable[[], np.ndarray]) -> bytes:
    return encode_jpeg(pixels(), _FRAME_QUALITY)


def frame_pairs(pack: Pack, rows: np.ndarray, interval: float, gap: float | None) -> np.ndarray:
    """(anchor, partner) rows among `rows`, shape (N, 2). Without a `gap`, a frame is its own partner."""
    if not gap or not len(rows):
        return np.stack([rows, rows], axis=1)
    pairs = []
    for clip in np.split(rows, np.flatnonzero(np.diff(pack.groups()[1][rows])) + 1):
        times, is_anchor = pack.time[clip], video.Ticks(interval)
        anchors = np.flatnonzero([is_anchor(time) for time in times])
        partners = np.searchsorted(times, times[anchors] + gap - video.TIME_SLACK)
        pairs.append(clip[np.stack([anchors, partners], axis=1)[partners < len(clip)]])
    return np.concatenate(pairs)
