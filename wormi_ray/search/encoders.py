"""Encoders of frames to latents, and their decoders. A library has one, frozen once it is fitted."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss

from wormi_ray.data.frame_dataset import Frames
from wormi_ray.knn.latents import FloatArray, Latents
from wormi_ray.search.config import EncoderConfig
from wormi_ray.search.metadata import ENCODER_FILE, EncoderMetadata
from wormi_ray.search.preprocessing import Preprocessing
from wormi_ray.torch_utils.training import load_weights, step_optimizer
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

IMAGE_SIZE = 64
_FRAME_BATCH_SIZE = 256
_CPU_FRAME_BATCH_SIZE = 64  # as floats, this many frames fit in a CPU's cache


class Encoder(nn.Module):
    """The base class of encoders. `settings` says whether one has a σ and a decoder.

    Frames are uint8 [batch, height, width, 3], and images are float [batch, 3, 64, 64] from 0 to 1.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.settings = config
        self._device_marker: Tensor
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    def fit(self, frames: Frames, dtype: torch.dtype) -> ProgressGenerator[list[dict[str, float]]]:
        """Fit to `frames`, and return each epoch's losses. `dtype` is for autocast; weights stay float32."""
        raise NotImplementedError

    def prepare_inputs(self, frames: Frames) -> Tensor:
        """Convert `frames` to the input of `encode_distribution`."""
        return self.convert_to_images(frames)

    def encode_distribution(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the mean and std [batch, latent_dim] of `images`. A deterministic encoder's std is None."""
        raise NotImplementedError

    def decode_images(self, latents: Tensor) -> Tensor:
        """Decode `latents` [batch, latent_dim] to images."""
        raise BadInput(f"the {self.settings.kind} encoder has no decoder")

    @torch.inference_mode()
    def encode(self, frames: Frames) -> Latents:
        """Encode `frames` to latents [batch, latent_dim]."""
        parts = []
        batch_size = _CPU_FRAME_BATCH_SIZE if self._device_marker.is_cpu else _FRAME_BATCH_SIZE
        for start in range(0, len(frames), batch_size):
            mean, std = self.encode_distribution(self.prepare_inputs(frames[start : start + batch_size]))
            parts.append(Latents(mean.cpu().numpy(), None if std is None else std.cpu().numpy()))
        return Latents.from_parts(parts)

    @torch.inference_mode()
    def decode(self, mean: FloatArray, mean_residual: FloatArray | None = None) -> Frames:
        """Decode `mean` [..., latent_dim] to frames [..., 64, 64, 3], adding `mean_residual` [3, 64, 64]."""
        device = self._device_marker.device
        latents = torch.tensor(mean, dtype=torch.float32, device=device).flatten(end_dim=-2)
        residual = latents.new_tensor(0 if mean_residual is None else mean_residual)
        frames = np.concatenate(
            [
                _convert_to_frames(self.decode_images(batch) + residual)
                for batch in latents.split(_FRAME_BATCH_SIZE)
            ]
        )
        return frames.reshape(*mean.shape[:-1], *frames.shape[1:])

    @torch.inference_mode()
    def compute_mean_residual(self, frames: Frames) -> FloatArray:
        """Return the mean reconstruction error [3, 64, 64] on `frames`, such as an unseen background."""
        images = self.convert_to_images(frames)
        return (images - self.decode_images(self.encode_distribution(images)[0])).mean(0).cpu().numpy()

    def resize_frames(self, frames: Frames) -> Frames:
        """Resize `frames` to [batch, 64, 64, 3], the size of decoded frames."""
        batches = np.array_split(frames, len(frames) // _FRAME_BATCH_SIZE + 1)
        return np.concatenate([_convert_to_frames(self.convert_to_images(batch)) for batch in batches])

    def convert_to_images(self, frames: Frames) -> Tensor:
        """Convert `frames` of any size to images."""
        images = self._convert_frames(frames)
        if images.shape[2:] == (IMAGE_SIZE, IMAGE_SIZE):
            return images
        return interpolate(images, (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)

    def _convert_frames(self, frames: Frames) -> Tensor:
        return torch.tensor(frames, device=self._device_marker.device).permute(0, 3, 1, 2) / 255


class PcaEncoder(Encoder):
    """PCA, which needs no gradient steps. Distances between its latents approximate those between images."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.centre = nn.Buffer(torch.zeros(3 * IMAGE_SIZE**2))
        self.components = nn.Buffer(torch.zeros(config.width, 3 * IMAGE_SIZE**2))

    def fit(self, frames: Frames, dtype: torch.dtype) -> ProgressGenerator[list[dict[str, float]]]:
        pixels = self.convert_to_images(frames).flatten(1)
        self.centre.copy_(pixels.mean(0))
        rank = min(self.settings.width + 32, *pixels.shape)
        directions = torch.svd_lowrank(pixels.sub_(self.centre), rank, niter=3)[2].T[: self.settings.width]
        self.components[: len(directions)] = directions
        yield 1
        return []

    def encode_distribution(self, images: Tensor) -> tuple[Tensor, None]:
        return (images.flatten(1) - self.centre) @ self.components.T, None

    def decode_images(self, latents: Tensor) -> Tensor:
        return torch.addmm(self.centre, latents, self.components).view(-1, 3, IMAGE_SIZE, IMAGE_SIZE)


class VaeEncoder(Encoder):
    """The paper's β-VAE, with the layer shapes of PlaNet's four-convolution encoder and decoder."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        down = [nn.Conv2d(*channels, 4, 2) for channels in ((3, 32), (32, 64), (64, 128), (128, 256))]
        up = [nn.ConvTranspose2d(*sizes, 2) for sizes in ((128, 64, 5), (64, 32, 6), (32, 3, 6))]
        self.down = nn.Sequential(
            *(module for layer in down for module in (layer, nn.ReLU())),
            nn.Flatten(),
            nn.Linear(1024, 2 * config.width),
        )
        self.up = nn.Sequential(
            nn.Linear(config.width, 1024),
            # The first transposed convolution has a 1×1 input, and is far faster as a linear layer.
            nn.Linear(1024, 128 * 5 * 5),
            nn.Unflatten(1, (128, 5, 5)),
            *(module for layer in up for module in (nn.ReLU(), layer)),
        )

    def fit(self, frames: Frames, dtype: torch.dtype) -> ProgressGenerator[list[dict[str, float]]]:
        config = self.settings
        loss_history = []
        optimizer = torch.optim.Adam(self.parameters(), config.learning_rate, fused=True)
        for epoch in range(config.epochs):
            beta = config.beta * compute_beta_factor(epoch / config.epochs)
            losses = []
            for rows in torch.randperm(len(frames)).split(config.batch_size):
                images = self.convert_to_images(frames[rows.numpy()])
                with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
                    mean, std = self.encode_distribution(images)
                    error = mse_loss(self.decode_images(mean + std * torch.randn_like(std)), images)
                divergence = ((mean**2 + std**2 - 1) / 2 - std.log()).sum(1).mean()
                step_optimizer(optimizer, error + beta * divergence)
                losses.append(error.item())
                yield 1
            loss_history.append({"reconstruction": float(np.mean(losses))})
        return loss_history

    def encode_distribution(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.down(images - 0.5).float().chunk(2, dim=1)
        return mean, (log_std - 2).clamp(-20, 5).exp()  # at σ = 1, noise would dominate the first epochs

    def decode_images(self, latents: Tensor) -> Tensor:
        return self.up(latents).float() + 0.5


class PretrainedEncoder(Encoder):
    """A vision model's pooled features. Only its preprocessing is fitted, and it has no decoder."""

    def __init__(self, config: EncoderConfig) -> None:
        from transformers import AutoModel

        from wormi_ray.torch_utils.huggingface import load_model

        super().__init__(config)
        self.model: Any = load_model(AutoModel, config.model, torch.float32)
        self.preprocessing = Preprocessing()

    def fit(self, frames: Frames, dtype: torch.dtype) -> ProgressGenerator[list[dict[str, float]]]:
        self.preprocessing.fit(self.settings.model, self.model.config)
        try:
            self.encode(frames[:1])
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            height, width = self.preprocessing.size.tolist()
            raise BadInput(
                f"encoder.model: {self.settings.model} gives no pooled features "
                f"for a {height}×{width} image: {error}"
            ) from error
        yield 1
        return []

    def prepare_inputs(self, frames: Frames) -> Tensor:
        return self.preprocessing(self._convert_frames(frames))

    def encode_distribution(self, images: Tensor) -> tuple[Tensor, None]:
        return self.model(images).pooler_output.flatten(1), None


def compute_beta_factor(progress: float) -> float:
    """Return the factor on β at `progress` (0 to 1): 0 in the first tenth of training, 1 in the last."""
    return min(max((progress - 0.1) / 0.8, 0), 1)


def count_fitting_steps(config: EncoderConfig, frame_count: int) -> int:
    """Return the number of progress steps that fitting to `frame_count` frames yields."""
    return config.epochs * math.ceil(frame_count / config.batch_size) if config.kind == "vae" else 1


def create_encoder(config: EncoderConfig) -> Encoder:
    """Create an unfitted encoder of `config.kind`, in evaluation mode."""
    return {"pca": PcaEncoder, "vae": VaeEncoder, "pretrained": PretrainedEncoder}[config.kind](config).eval()


def load_encoder(directory: Path, device: torch.device | str = "cpu") -> Encoder:
    """Load the fitted encoder in `directory` onto `device`."""
    encoder = create_encoder(EncoderMetadata.load(directory / ENCODER_FILE).settings)
    load_weights(encoder, directory)
    return encoder.to(device)


def _convert_to_frames(images: Tensor) -> Frames:
    return images.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
