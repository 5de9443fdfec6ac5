"""HTTP request and response models, and their size limits. Their names appear in the OpenAPI schema."""

import base64
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image
from pydantic import AfterValidator, BaseModel, Discriminator, Field, Tag

from wormi_ray.config.base import BaseConfig
from wormi_ray.data.frame_dataset import Frames
from wormi_ray.rollout.agent import RetrievedWorldModel
from wormi_ray.search.config import MAX_HORIZON
from wormi_ray.utils.errors import BadInput, prefix_errors

MAX_BODY_BYTES = 8 * 2**20
MAX_STEPS = 256
MAX_OBSERVATION_CHARACTERS = 20_000
MAX_COMMANDS = 5000
MAX_PIXELS = 2**23
"""The limit on the sum over all frames of a request."""
MAX_FRAME_SIDE = 16_384
"""Resizing takes memory in proportion to a frame's height, however narrow the frame is."""
MAX_ACTION_VALUES = 2**19
MAX_ACTION_CHARACTERS = 2**22


def _check_action_size(actions: list[Any]) -> list[Any]:
    """Reject `actions` that would create a huge array: NumPy pads every value to the longest string."""
    values = list(actions)
    max_length = 0
    for value in values:  # Nested values are appended during the iteration.
        if isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            max_length = max(max_length, len(value))
        if len(values) > MAX_ACTION_VALUES:
            raise ValueError(f"expected at most {MAX_ACTION_VALUES} values, including nested ones")
    if len(values) * max_length > MAX_ACTION_CHARACTERS:
        raise ValueError(
            f"{len(values)} values padded to length {max_length} exceed {MAX_ACTION_CHARACTERS} characters"
        )
    return actions


ActionSize = AfterValidator(_check_action_size)
Text = Annotated[str, Field(max_length=MAX_OBSERVATION_CHARACTERS)]
Command = Annotated[str, Field(max_length=1000)]
Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON)]


class BaseRequest(BaseConfig):
    """The fields common to all request bodies."""

    exclude: Annotated[list[Command], Field(max_length=10_000)] = []
    """The names of the world models to exclude from retrieval."""


class TextAct(BaseRequest):
    """An `/act` request with the full text history of an episode."""

    observations: Annotated[list[Text], Field(min_length=1, max_length=MAX_STEPS)]
    actions: Annotated[list[Command], Field(max_length=MAX_STEPS)] = []
    admissible_commands: Annotated[list[Command], Field(max_length=MAX_COMMANDS)] | None = None


class FramesRequest(BaseRequest):
    """A request body that contains frames."""

    frames: Annotated[list[str], Field(min_length=1, max_length=MAX_STEPS)]
    """Base64 PNG or JPEG images, oldest first."""

    def count_pixels(self) -> int:
        """Return the total pixel count, read from the image headers. Raises BadInput above the limits."""
        pixel_count = 0
        for index, text in enumerate(self.frames):
            with prefix_errors(f"frames.{index}"):
                pixel_count += _count_frame_pixels(text)
            if pixel_count > MAX_PIXELS:
                raise BadInput(f"frames: expected at most {MAX_PIXELS} pixels, got {pixel_count} or more")
        return pixel_count

    def decode_frames(self) -> list[Frames]:
        """Return the frames as uint8 arrays of shape [height, width, 3]. BaseRequest `count_pixels` first."""
        frames = []
        for index, text in enumerate(self.frames):
            with prefix_errors(f"frames.{index}"):
                frames.append(_decode_frame(text)[0])
        return frames


# A client sends each frame again until it leaves the window.
_decoded_frames: LRUCache[str, tuple[Frames, int]] = LRUCache(
    2**26, lambda entry: entry[0].nbytes + entry[1] + 1024
)
_decode_lock = threading.Lock()


@cached(_decoded_frames, key=lambda text: text, lock=_decode_lock)
def _decode_frame(text: str) -> tuple[Frames, int]:
    """Return the frame, and the length of `text`, which the cache holds too."""
    with _open_image(text) as image:
        return np.asarray(image.convert("RGB")), len(text)


def _count_frame_pixels(text: str) -> int:
    with _decode_lock:
        entry = _decoded_frames.get(text)
    if entry is not None:
        return entry[0].size // 3
    with _open_image(text) as image:
        return image.width * image.height


@contextmanager
def _open_image(text: str) -> Iterator[Image.Image]:
    """Yield the base64 image `text` with only its header read. Decoding errors become BadInput."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(text)), formats=("PNG", "JPEG"))
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_FRAME_SIDE:
            raise Image.DecompressionBombError
        if image.mode.startswith("I"):  # Converting a 16-bit or 32-bit image would clip it to white.
            raise ValueError
        yield image
    except Image.DecompressionBombError as error:
        raise BadInput(f"expected at most {MAX_PIXELS} pixels, and {MAX_FRAME_SIDE} per side") from error
    except (ValueError, OSError, SyntaxError) as error:
        raise BadInput("expected a complete 8-bit PNG or JPEG in base64, with no data: prefix") from error


class FrameAct(FramesRequest):
    """An `/act` request with the most recent frames of an episode."""

    actions: Annotated[list[Any], Field(max_length=MAX_STEPS), ActionSize] | None = None
    horizon: Horizon | None = None


class Predict(FramesRequest):
    """A `/predict` request."""

    actions: Annotated[list[Any], Field(min_length=1, max_length=MAX_HORIZON), ActionSize] | None = None
    horizon: Horizon = 20
    """The number of frames to predict if `actions` is omitted."""


class Watch(BaseRequest):
    """A `/watch` request."""

    split: Command | None = None
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0


Act = Annotated[
    Annotated[TextAct, Tag("body")] | Annotated[FrameAct, Tag("pixels")],
    Discriminator(lambda body: "pixels" if isinstance(body, dict) and "frames" in body else "body"),
]


class Acted(BaseModel):
    """An `/act` response."""

    action: Any
    world_models: list[RetrievedWorldModel]
    plan: list[Any] | None = None
    """The planned actions, starting with `action`. Only an agent that observes frames returns them."""
    committed: int | None = None
    """How many actions the agent would execute before it plans again."""


class Predicted(BaseModel):
    """A `/predict` response."""

    frames: list[str]
    novelty: list[float]
    action_found: list[bool]
    world_model: str


def format_validation_error(error: Any) -> str:
    """Format a pydantic `error` as `field: message`, omitting the input, which may be large."""
    if isinstance(error["input"], bytes):
        return "content-type: expected application/json"
    path = [str(part) for part in error["loc"] if part not in ("body", "pixels")]
    field = "body" if error["type"] == "json_invalid" or not path else ".".join(path)
    return f"{field[:100].encode(errors='replace').decode()}: {error['msg']}"
