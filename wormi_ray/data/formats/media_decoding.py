"""Decodes arrays, image files and videos to uint8 RGB frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from wormi_ray.data.frame_dataset import Frames
from wormi_ray.utils.errors import BadInput

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif")
MAX_PIXELS = 4096 * 4096
_CHANNEL_COUNTS = (1, 3, 4)
# The whitelist excludes playlist formats, which could open other files.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif"}


def is_image_path(text: str) -> bool:
    """Return whether `text` ends with the suffix of an image file."""
    return text.lower().endswith(IMAGE_SUFFIXES)


def convert_to_rgb(frames: Any, location: object) -> Iterator[Frames]:
    """Yield each of `frames` [frame_count, ...] as uint8 [height, width, 3].

    The pixel range is inferred from all frames together, since a single frame may be dark.
    """
    array = np.asarray(frames)
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4 or not array.size or array.dtype.kind not in "buif":
        raise BadInput(
            f"{location}: an observation is {array.dtype} {array.shape[1:]}: neither text nor a picture"
        )
    is_channels_first = array.shape[1] in _CHANNEL_COUNTS
    is_channels_last = array.shape[3] in _CHANNEL_COUNTS
    if is_channels_first == is_channels_last:
        reason = (
            "either its first or its last axis could be"
            if is_channels_first
            else "no axis of 1, 3 or 4 can be"
        )
        raise BadInput(f"{location}: a frame has the shape {array.shape[1:]}, and {reason} the colours")
    array = np.moveaxis(array, 1, 3) if is_channels_first else array
    if array.shape[3] == 4 and array[..., 3].min() != array[..., 3].max():
        raise BadInput(
            f"{location}: a fourth channel varies, so this is transparent or a stack of frames: save RGB"
        )
    scale = _get_pixel_scale(array[..., :3], location)
    for frame in array[..., :3]:
        pixels = frame if frame.dtype == np.uint8 else np.rint(frame * scale).astype(np.uint8)
        yield np.broadcast_to(pixels, (*frame.shape[:2], 3))


def read_image(file: Path) -> Frames:
    """Return the image `file` as uint8 [height, width, 3], with its EXIF orientation applied."""
    try:
        with Image.open(file, formats=("PNG", "JPEG", "BMP", "WEBP", "TIFF")) as source_image:
            _check_size(*source_image.size, file)
            image = ImageOps.exif_transpose(source_image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"can't read {file}: {error}") from error
    if image.mode.startswith("I;16"):
        return next(convert_to_rgb([np.asarray(image) / 65535], file))
    return next(convert_to_rgb([image if image.mode in ("F", "I") else image.convert("RGBA")], file))


def count_frames(video: Path) -> int:
    """Return the number of frames in `video`, by decoding it."""
    return sum(1 for _ in _decode_video(video))


def read_video(video: Path) -> Iterator[Frames]:
    """Yield each frame of `video` as uint8 [height, width, 3]."""
    return (frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False) for frame in _decode_video(video))


def _decode_video(file: Path) -> Iterator[av.VideoFrame]:
    try:
        with av.open(file.resolve(), container_options=_CONTAINER_OPTIONS) as video:
            codec = video.streams.video[0].cctx
            _check_size(codec.width, codec.height, file)
            yield from video.decode(video=0)
    except (av.FFmpegError, IndexError) as error:
        raise BadInput(f"can't read {file}: {error}") from error


def _check_size(width: int, height: int, file: Path) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(
            f"{file} is {width}×{height}, more than the {MAX_PIXELS:,} pixels that a frame may have"
        )


def _get_pixel_scale(array: NDArray[Any], location: object) -> float:
    low = float(array.min())
    high = float(array.max())
    if array.dtype.kind in "bf" and low >= 0 and high <= 1.001:
        return 255.0
    if (
        low >= 0
        and high <= 255
        and (array.dtype.kind != "f" or not any((frame % 1).any() for frame in array))
    ):
        return 1.0
    raise BadInput(f"{location}: pixels run from {low:g} to {high:g}: use 0 to 1, or whole numbers up to 255")
