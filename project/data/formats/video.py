"""Reading the frames of a video file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from project.errors import UserError, require
from project.files import PathLike


def frames(path: PathLike) -> Iterator[tuple[float, Callable[[], np.ndarray]]]:
    """Yield each frame's time in seconds from the first, and a call that returns its upright RGB pixels."""
    av = require("av", "video")
    try:
        # An open file, because FFmpeg would take a name such as `a:b.mp4` for a protocol.
        with open(path, "rb") as file, av.open(file, mode="r") as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video stream. Remove it.")
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            first = None
            for number, frame in enumerate(container.decode(stream)):
                time = frame.time if frame.time is not None else number / float(stream.guessed_rate)
                first = time if first is None else first
                yield time - first, partial(_pixels, frame)
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"Cannot read the video {path}: {error.strerror}. Repair or remove it.") from error


def _pixels(frame: Any) -> np.ndarray:
    # Frames are converted side by side already, and a forked worker would hang on collecting one that owns threads.
    pixels = frame.to_ndarray(format="rgb24", threads=1)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


class Ticks:
    """Picks, from rising times, the first at or after each of `start`, `start + interval`, ..."""

    def __init__(self, interval: float, start: float = 0.0) -> None:
        self.interval, self.start, self.last = interval, start, -1

    def __call__(self, time: float) -> bool:
        if not self.interval:
            return True
        tick = int((time - self.start + TIME_SLACK) // self.interval)
        picked, self.last = tick > self.last, max(tick, self.last)
        return picked


TIME_SLACK = 1e-3  # containers round times to the millisecond
