"""The PCA, VAE and pretrained encoders."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModel, Dinov2Config, Dinov2Model, ViTConfig, ViTModel

from trails import Trails
from wormi_ray import BadInput
from wormi_ray.search.config import EncoderConfig
from wormi_ray.search.encoders import compute_beta_factor, create_encoder, load_encoder
from wormi_ray.search.metadata import ENCODER_FILE, EncoderMetadata
from wormi_ray.search.prediction_metrics import compare_frames
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.torch_utils.huggingface import load_image_processor
from wormi_ray.torch_utils.training import WEIGHTS_FILE, save_weights
from wormi_ray.utils.progress import run_generator

FRAMES = Trails().views[:8]


def fit_encoder(**options):
    torch.manual_seed(0)
    encoder = create_encoder(EncoderConfig(**options))
    return encoder, run_generator(encoder.fit(FRAMES, DeviceConfig("cpu").dtype))


def test_pca_matches_float64_svd():
    encoder, _ = fit_encoder(width=3)
    pixels = encoder.convert_to_images(FRAMES).flatten(1).double().numpy()
    left_vectors, singular_values, _ = np.linalg.svd(pixels - pixels.mean(0), full_matrices=False)
    latents = encoder.encode(FRAMES)
    assert np.abs(latents.mean) == pytest.approx(np.abs(left_vectors * singular_values)[:, :3], abs=1e-2)
    assert latents.std is None


def test_pca_is_lossless_when_components_exceed_frames():
    encoder, _ = fit_encoder(width=20)
    l1, ssim = compare_frames(encoder.decode(encoder.encode(FRAMES).mean), encoder.resize_frames(FRAMES))
    assert l1.max() < 1e-3 and ssim.min() > 0.99


def test_vae_learns_to_reconstruct_frames():
    encoder, loss_history = fit_encoder(kind="vae", width=8, epochs=40, learning_rate=1e-3)
    assert loss_history[-1]["reconstruction"] < loss_history[0]["reconstruction"] * 0.7
    assert (encoder.encode(FRAMES).std > 0).all()
    with torch.autocast("cpu"):
        mean, std = encoder.encode_distribution(encoder.convert_to_images(FRAMES[:1]))
        assert mean.dtype == std.dtype == encoder.decode_images(mean).dtype == torch.float32  # for the losses


def test_beta_rises_from_epoch_25_to_225_of_250():
    assert [compute_beta_factor(epoch / 250) for epoch in (0, 25, 125, 225, 249)] == pytest.approx(
        [0, 0, 0.5, 1, 1]
    )


def test_pretrained_encoder_encodes_without_decoder(tmp_path):
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(tmp_path)
    encoder, _ = fit_encoder(kind="pretrained", model=str(tmp_path))
    mean = encoder.encode(FRAMES).mean
    assert len(np.unique(mean, axis=0)) == 8
    with pytest.raises(BadInput, match="no decoder"):
        encoder.decode(mean)


def write_dinov2(directory, processor=None):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.1)
    Dinov2Model(config).save_pretrained(directory)
    if processor:
        (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(directory)


def save_metadata(directory, source):
    config = EncoderConfig(kind="pretrained", model=source)
    EncoderMetadata(settings=config, frames=8, curve=[]).save(directory / ENCODER_FILE)


CROPPING_PROCESSOR = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 128},
    "crop_size": {"height": 112, "width": 112},
    "image_mean": [0.2, 0.5, 0.7],
    "image_std": [0.5, 0.3, 0.2],
}


@pytest.mark.parametrize("processor", [None, CROPPING_PROCESSOR, CROPPING_PROCESSOR | {"crop_size": 64}])
def test_pretrained_encoder_sees_every_edge_of_the_frame(tmp_path, processor):
    encoder, _ = fit_encoder(kind="pretrained", model=write_dinov2(tmp_path, processor))
    frames = np.zeros((5, 64, 64, 3), np.uint8)
    frames[1, 0] = frames[2, -1] = frames[3, :, 0] = frames[4, :, -1] = 255
    latents = encoder.encode(frames).mean
    assert np.abs(latents[1:] - latents[0]).max(axis=1).min() > 1e-3


def test_pretrained_encoder_equals_the_image_processor_without_its_crop(tmp_path):
    source = write_dinov2(tmp_path / "model", CROPPING_PROCESSOR)
    save_metadata(tmp_path, source)
    save_weights(fit_encoder(kind="pretrained", model=source)[0], tmp_path)
    frames = np.random.default_rng(0).integers(64, 192, (2, 90, 160, 3), np.uint8)
    inputs = load_image_processor(source)(
        [Image.fromarray(frame) for frame in frames],
        size={"height": 112, "width": 112},
        do_center_crop=False,
        return_tensors="pt",
    )
    expected = AutoModel.from_pretrained(source)(**inputs).pooler_output.detach().numpy()
    assert load_encoder(tmp_path).encode(frames).mean == pytest.approx(expected, abs=0.02)


def test_pretrained_encoder_uses_the_configured_size_when_there_is_no_processor(tmp_path, capsys):
    config = ViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=96)
    ViTModel(config).save_pretrained(tmp_path)
    encoder, _ = fit_encoder(kind="pretrained", model=str(tmp_path))
    assert encoder.encode(FRAMES).mean.shape == (8, 16)
    assert "resized to 96×96" in capsys.readouterr().err


def test_load_encoder_keeps_64_pixels_when_the_weights_hold_no_preprocessing(tmp_path):
    source = write_dinov2(tmp_path / "model", CROPPING_PROCESSOR)
    model = AutoModel.from_pretrained(source)
    save_metadata(tmp_path, source)
    save_file(
        {f"model.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / WEIGHTS_FILE
    )
    frames = np.random.default_rng(0).integers(0, 256, (2, 90, 160, 3), np.uint8)
    images = torch.tensor(frames).permute(0, 3, 1, 2) / 255
    images = torch.nn.functional.interpolate(images, (64, 64), mode="bilinear", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = model((images - mean) / std).pooler_output.detach().numpy()
    assert load_encoder(tmp_path).encode(frames).mean == pytest.approx(expected, abs=1e-5)
