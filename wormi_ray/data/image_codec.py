"""Text encodings of frames: data URIs, which keep a report in one file, and base64 for JSON."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from wormi_ray.data.frame_dataset import Frames

_MAX_VIDEO_FRAMES = 400
_MILLISECONDS_PER_STEP = 50


def encode_strip_uri(frames: Frames) -> str:
    """Return the data URI of a PNG image with `frames` [frame_count, height, width, 3] side by side."""
    return _encode_uri(Image.fromarray(np.hstack(list(frames))), "png")


def encode_png(frame: Frames) -> str:
    """Return `frame` [height, width, 3] as a base64 PNG image."""
    return _encode_base64(Image.fromarray(frame), "png", compress_level=1)


def encode_video_uri(frames: Sequence[Frames]) -> str:
    """Return the data URI of an animated WebP image of `frames`. A long sequence is subsampled."""
    stride = len(frames) // _MAX_VIDEO_FRAMES + 1
    first, *rest = (Image.fromarray(frame) for frame in frames[::stride])
    return _encode_uri(
        first, "webp", save_all=True, append_images=rest, duration=_MILLISECONDS_PER_STEP * stride, loop=0
    )


def _encode_uri(image: Image.Image, image_format: str, **options: Any) -> str:
    return f"data:image/{image_format};base64,{_encode_base64(image, image_format, **options)}"


def _encode_base64(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return base64.b64encode(buffer.getvalue()).decode()
