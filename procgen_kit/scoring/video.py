"""Writes a clip of several envs side by side."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from procgen_kit.config.games import FRAMES_PER_SECOND
from procgen_kit.scoring.referee import SHORT_CLIP_STEPS
from procgen_kit.system.errors import Refused

CODECS = {".gif": "gif", ".mp4": "libx264", ".webm": "libvpx-vp9"}


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in CODECS or path.is_dir():
        raise Refused(f"--video {path}: give a file name that ends in {', '.join(CODECS)}.")


def write_short_clip(clip: list[np.ndarray], path: Path) -> None:
    """The clip that a run stores. It stays under 500 kB, though a game that scrolls would fill twice that."""
    write_video(clip[:SHORT_CLIP_STEPS], path, scale=2, bit_rate="320k")


def write_video(clip: list[np.ndarray], path: Path, scale: int = 3, bit_rate: str | None = None) -> None:
    """Each entry of `clip` is `[envs, H, W, 3]`. `bit_rate` is the most that an MP4 may spend."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".gif":
        from PIL import Image

        first, *rest = (
            Image.fromarray(picture).quantize(128, Image.Quantize.FASTOCTREE)
            for picture in _pictures(clip, scale)
        )
        first.save(path, save_all=True, append_images=rest, duration=1000 // FRAMES_PER_SECOND, loop=0)
        return
    import av

    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(CODECS[path.suffix.lower()], FRAMES_PER_SECOND)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = next(_pictures(clip, scale)).shape[:2]
        stream.pix_fmt = "yuv420p"
        stream.options = (
            {"crf": "30", "b": "0", "deadline": "realtime", "cpu-used": "6"}
            if path.suffix.lower() == ".webm"
            else {"preset": "veryfast"}
        )
        if bit_rate:
            stream.options |= {"maxrate": bit_rate, "bufsize": bit_rate}
        for picture in _pictures(clip, scale):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def as_mp4(path: Path) -> bytes:
    """A clip in H.264, which every browser plays."""
    import av

    with av.open(str(path)) as source, tempfile.TemporaryDirectory() as scratch:
        frames = [frame.to_ndarray(format="rgb24")[None] for frame in source.decode(video=0)]
        write_video(frames, Path(scratch, "clip.mp4"), scale=1)
        return Path(scratch, "clip.mp4").read_bytes()


def _pictures(clip: list[np.ndarray], scale: int) -> Iterator[np.ndarray]:
    for frames in clip:
        yield np.concatenate(list(frames), axis=1).repeat(scale, axis=0).repeat(scale, axis=1)
