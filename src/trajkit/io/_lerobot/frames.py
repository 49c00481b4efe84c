"""Frames from videos and image files, and PNG from frames. All are uint8 `[H, W, 3]`."""

import contextlib
import itertools
import pathlib
from collections.abc import Iterable, Iterator

import av
import numpy as np

from trajkit.io._container import FormatError
from trajkit.io._lerobot.folder import Clip, ListedEpisode

_IMAGE_CODECS = {b"\x89PNG": "png", b"\xff\xd8": "mjpeg", b"II*\0": "tiff", b"RIFF": "webp"}
# PyAV 19 dropped this option. Earlier ones refuse a tag that is not UTF-8 without it.
_ANY_TAGS = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


class Video:
    """The times of a file's frames, from which an episode's are found by counting."""

    def __init__(self, path: pathlib.Path, fps: float) -> None:
        self.path, self._half_step = path, 0.5 / fps
        with _opened(path) as (container, stream):
            packets = [
                (packet.pts, packet.is_discard, packet.is_keyframe)
                for packet in container.demux(stream)
                if packet.size and not packet.is_corrupt
            ]
            if len(packets) < stream.frames or not packets:
                raise FormatError(
                    f"{path} is truncated: it holds {len(packets)} of its {stream.frames} frames"
                )
            self._stamps = np.sort([pts for pts, is_hidden, _ in packets if not is_hidden])
            self._keys = sorted(pts for pts, _, is_key in packets if is_key)
            self._seconds = (self._stamps - self._stamps[0]) * float(stream.time_base)

    def frames(self, clip: Clip, episode: ListedEpisode) -> Iterator[av.VideoFrame]:
        first, stop = self._seconds.searchsorted(
            np.array([clip.start, clip.stop]) - self._half_step
        )
        if stop - first != episode.length:
            raise ValueError(
                f"it has {stop - first} frames of episode {episode.number}, but the metadata "
                f"counts {episode.length}"
            )
        stamps = self._stamps[first:stop].tolist()
        with _opened(self.path) as (container, stream):
            stream.codec_context.options = {"err_detect": "explode"}
            # Seeking goes by the order of decoding, so the last key frame may be too late.
            if (key := int(np.searchsorted(self._keys, stamps[0], "right")) - 2) > 0:
                container.seek(self._keys[key], stream=stream)
            frames = itertools.dropwhile(
                lambda each: each.pts < stamps[0], container.decode(stream)
            )
            for step, stamp in enumerate(stamps):
                frame = next(frames, None)
                if frame is None or frame.pts != stamp or frame.is_corrupt:
                    raise ValueError(f"frame {step} of episode {episode.number} cannot be decoded")
                yield frame


def decode_image(data: bytes) -> av.VideoFrame:
    codec = next((name for start, name in _IMAGE_CODECS.items() if data.startswith(start)), None)
    if codec is None:
        raise ValueError("an image is not PNG, JPEG, TIFF or WebP")
    decoder = av.CodecContext.create(codec, "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "explode+crccheck"}
    with _explained("an image cannot be decoded"):
        (frame,) = decoder.decode(av.Packet(data))
    if frame.format.components[0].bits > 8:
        raise ValueError("an image has over 8 bits a channel. Leave it out with cameras.")
    return frame


def to_pixels(
    frames: Iterable[av.VideoFrame], count: int, shape: tuple[int, ...], *, may_resize: bool
) -> np.ndarray:
    """uint8 `[count, *shape]`."""
    pixels = np.empty((count, *shape), np.uint8)
    to_rgb, to_size = (
        av.video.reformatter.VideoReformatter(),
        av.video.reformatter.VideoReformatter(),
    )
    for row, frame in enumerate(frames):
        frame = to_rgb.reformat(frame, format="rgb24")
        if (frame.height, frame.width) != shape[:2]:
            if not may_resize:
                raise ValueError(
                    f"its frames are {frame.height}x{frame.width}, but the metadata says "
                    f"{shape[0]}x{shape[1]}. Give image_size to read them."
                )
            frame = to_size.reformat(frame, shape[1], shape[0], interpolation="AREA")
        pixels[row] = frame.to_ndarray()
    return pixels


def resize(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """`[T, H, W, 3]` at another height and width."""
    return to_pixels(_from_pixels(pixels), len(pixels), (*size, 3), may_resize=True)


def encode_images(pixels: np.ndarray) -> list[bytes]:
    """A PNG for each of `[T, H, W, 3]`."""
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width = pixels.shape[1:3]
    encoder.pix_fmt, encoder.thread_count = "rgb24", 1
    encoder.options = {"pred": "up", "compression_level": "2"}
    frames = itertools.chain(_from_pixels(pixels), [None])
    return [bytes(packet) for frame in frames for packet in encoder.encode(frame)]


def _from_pixels(pixels: np.ndarray) -> Iterator[av.VideoFrame]:
    return (av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24") for each in pixels)


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    """As MP4 whatever it holds: FFmpeg would open the files and URLs that a playlist names."""
    with open(path, "rb") as file:
        with _explained("it is truncated, or is not an MP4 video"):
            container = av.open(file, format="mp4", **_ANY_TAGS)
        with container, _explained("it cannot be decoded"):
            if not container.streams.video:
                raise ValueError("it is truncated, or has no video")
            yield container, container.streams.video[0]


@contextlib.contextmanager
def _explained(cause: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"{cause} ({error.strerror})") from None
