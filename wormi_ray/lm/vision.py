"""Image inputs for a multimodal reasoner (appendix D.2). Image token ids are above every vocabulary."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor

from wormi_ray.lm.batch_layout import forward_context

FIRST_IMAGE_TOKEN = 2**32
_IMAGE_SIZE = 256
_CACHE_SIZE = 2048


class ObservationSegment(str):
    """The text segment of an observation, with its renderer. A text-only model uses it as a plain string."""

    render: Callable[[str], Image | None]
    observation: str

    @classmethod
    def from_text(
        cls, text: str, render: Callable[[str], Image | None], observation: str
    ) -> ObservationSegment:
        """Create the segment `text`, whose image is `render(observation)`."""
        segment = cls(text)
        segment.render = render
        segment.observation = observation
        return segment


class ImageTokenizer:
    """Assigns token ids to images, and embeds those ids in the forward pass. For SmolVLM and Idefics3."""

    def __init__(self, config: Any) -> None:
        self._tokens_per_image = (_IMAGE_SIZE // config.vision_config.patch_size // config.scale_factor) ** 2
        self._image_ids: LRUCache[str, int | None] = LRUCache(_CACHE_SIZE)
        self._images: LRUCache[int, Any] = LRUCache(_CACHE_SIZE)  # pixels, replaced by embeddings on use

    def encode(self, segment: ObservationSegment) -> range:
        """Return the token ids of the image of `segment`, or none if its environment renders no image."""
        image_id = self._image_ids.get(segment.observation, -1)
        if image_id is not None and self._images.get(image_id) is None:
            image_id = self._cache_image(segment.render(segment.observation))
            self._image_ids[segment.observation] = image_id
        if image_id is None:
            return range(0)
        first_token = FIRST_IMAGE_TOKEN + image_id * self._tokens_per_image
        return range(first_token, first_token + self._tokens_per_image)

    def embed(self, model: Any, embed_text: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """Map text and image `tokens` [batch_size, length] to [batch_size, length, hidden_size]."""
        is_image = tokens >= FIRST_IMAGE_TOKEN
        embeddings = embed_text(tokens.masked_fill(is_image, 0))
        # If layer 0 is skipped, a cached layer output replaces the embeddings.
        if 0 in forward_context.get().layers and is_image.any():
            indices = [
                divmod(token - FIRST_IMAGE_TOKEN, self._tokens_per_image)
                for token in tokens[is_image].tolist()
            ]
            embeddings[is_image] = torch.stack(
                [self._embed_image(model, image_id)[row] for image_id, row in indices]
            )
        return embeddings

    def _cache_image(self, image: Image | None) -> int | None:
        """Cache the pixels of `image`, and return their hash as its id."""
        if image is None:
            return None
        pixels = np.array(image.convert("RGB").resize((_IMAGE_SIZE, _IMAGE_SIZE)))
        image_id = int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=6).digest())
        self._images.setdefault(image_id, pixels)
        return image_id

    def _embed_image(self, model: Any, image_id: int) -> Tensor:
        """Return the embeddings [tokens_per_image, hidden_size] of a cached image."""
        if isinstance(image := self._images[image_id], np.ndarray):
            pixels = torch.tensor(image, device=model.device).permute(2, 0, 1) / 127.5 - 1
            self._images[image_id] = model.model.get_image_features(pixels[None, None]).pooler_output[0]
        return self._images[image_id]
