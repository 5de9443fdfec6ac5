"""Input preprocessing for a pretrained vision model. Its values are stored with the encoder's weights."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_IMAGENET_SIZE = 224
_PROBE_SIZE = 224


class Preprocessing(nn.Module):
    """Resizes a whole image, and normalizes it. Weights that lack its values keep the initial ones."""

    def __init__(self) -> None:
        super().__init__()
        self.size = nn.Buffer(torch.tensor([64, 64]))  # height, width
        self.is_bicubic = nn.Buffer(torch.tensor(False))
        self.channel_order = nn.Buffer(torch.arange(3))
        self.mean = nn.Buffer(torch.tensor(_IMAGENET_MEAN))
        self.std = nn.Buffer(torch.tensor(_IMAGENET_STD))
        self.register_load_state_dict_pre_hook(_add_missing_values)

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB `images` [batch, 3, height, width] from 0 to 1 to pixel values [batch, 3, *size]."""
        if list(images.shape[2:]) != (size := self.size.tolist()):
            mode = "bicubic" if self.is_bicubic else "bilinear"
            images = interpolate(images, size, mode=mode, antialias=True).clamp(0, 1)
        return (images[:, self.channel_order] - self.mean[:, None, None]) / self.std[:, None, None]

    def fit(self, source: str, config: Any) -> None:
        """Take the values from the image processor of the model `source`, whose configuration is `config`."""
        from wormi_ray.torch_utils.huggingface import has_image_processor, load_image_processor

        if has_image_processor(source):
            self._measure_processor(source, load_image_processor(source))
        else:
            self.size[:] = torch.tensor(getattr(config, "image_size", _IMAGENET_SIZE))
            log_message(
                f"{source} has no preprocessor_config.json: frames are resized to "
                f"{self.size[0]}×{self.size[1]}, and normalized with ImageNet's mean and standard deviation"
            )
        # A patch embedding drops the rows and columns past its last whole patch.
        self.size.sub_(self.size % self.size.new_tensor(getattr(config, "patch_size", 1)))

    def _measure_processor(self, source: str, processor: Any) -> None:
        """Read the size after any crop, and each channel's affine map, from the outputs for solid colors."""
        colors = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
        images = [Image.new("RGB", (_PROBE_SIZE, _PROBE_SIZE), color) for color in colors]
        pixels = torch.tensor(np.array(processor(images).get("pixel_values", [])))
        if pixels.ndim != 4 or pixels.shape[:2] != (len(colors), 3):
            raise BadInput(
                f"encoder.model: the image processor of {source} gives pixel_values of shape "
                f"{tuple(pixels.shape)} for 4 images, expected (4, 3, height, width)"
            )
        height, width = pixels.shape[2:]
        center_pixels = pixels[:, :, height // 2, width // 2].float()
        scales, channel_order = (center_pixels[1:] - center_pixels[0]).max(dim=0)
        self.size.copy_(torch.tensor([height, width]))
        self.is_bicubic.fill_(processor.resample in (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS))
        self.channel_order.copy_(channel_order)
        self.mean.copy_(-center_pixels[0] / scales)
        self.std.copy_(1 / scales)


def _add_missing_values(module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, value in module.named_buffers():
        weights.setdefault(prefix + name, value)
