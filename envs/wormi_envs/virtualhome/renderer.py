"""Rendering of the visible scene graph: one panel per piece of furniture, listing the objects on it."""

import math
import zlib
from collections import defaultdict

from PIL import Image, ImageDraw

from wormi_envs.virtualhome.observation_parser import Observation

IMAGE_SIZE = 256
_LINE_HEIGHT = 11
_MAX_PANELS = 100**2  # With many more, the panel height would round to zero.


def render_observation(observation: str) -> Image.Image:
    """Render `observation` in RGB. A panel's outline is thick if closed, and yellow if switched on."""
    parsed = Observation(observation)
    children_by_parent = defaultdict(list)
    for name, locations in parsed.locations.items():
        for parent in {location.split()[1] for location in locations}:
            children_by_parent[parent].append(name)
    panels = dict(sorted(children_by_parent.items())[:_MAX_PANELS]) | (
        {"hands": parsed.held} if parsed.held else {}
    )
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), _hash_to_color(parsed.room))
    canvas = ImageDraw.Draw(image)
    column_count = math.ceil(math.sqrt(len(panels)))
    canvas.text((2, 0), parsed.room[:IMAGE_SIZE], "black")
    for index, (parent, children) in enumerate(panels.items()):
        width = IMAGE_SIZE // column_count
        height = (IMAGE_SIZE - _LINE_HEIGHT) // column_count
        left = index % column_count * width
        top = _LINE_HEIGHT + index // column_count * height
        states = parsed.get_states(parent)
        outline = "yellow" if "on" in states else "black"
        canvas.rectangle(
            (left, top, left + width - 2, top + height - 2),
            _hash_to_color(parent),
            outline,
            3 if "closed" in states else 1,
        )
        for line_index, name in enumerate([parent.upper(), *children][: height // _LINE_HEIGHT]):
            canvas.text((left + 3, top + line_index * _LINE_HEIGHT), name[:IMAGE_SIZE], "black")
    return image


def _hash_to_color(name: str) -> tuple[int, ...]:
    return tuple(128 + channel // 2 for channel in zlib.crc32(name.encode()).to_bytes(4)[:3])
