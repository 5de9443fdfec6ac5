"""The error of predicted frames by horizon, for each search method and each baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel
from skimage.metrics import structural_similarity

from wormi_ray.data.actions import Actions, conform_actions
from wormi_ray.data.frame_dataset import FrameDataset, Frames
from wormi_ray.data.image_codec import encode_strip_uri
from wormi_ray.knn.latents import FloatArray, Latents, compute_kl_divergence
from wormi_ray.search.agent import MemoryWorldModel, SearchAgent
from wormi_ray.search.config import SearchConfig
from wormi_ray.search.predictors.nearest_neighbor import CONTEXT_FRAME_COUNT
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

_STRIP_COUNT = 2
_FRAMES_PER_STRIP = 10
_BYTES_PER_BATCH = 2**27


class HorizonMetrics(BaseModel):
    """One predictor's means over the samples, from 1 step ahead to the horizon."""

    l1: list[float]
    ssim: list[float]
    kl: list[float] | None
    """KL(predicted ‖ real), or None if the encoder has no σ."""
    standard_errors: dict[str, list[float]] = {}
    """The standard errors of those means, assuming independent samples."""

    @classmethod
    def from_scores(cls, scores: list[list[FloatArray]]) -> HorizonMetrics:
        """Average `scores` [samples, metrics, horizon], whose metrics are L1, SSIM and optionally KL."""
        standard_errors = np.std(scores, 0) / np.sqrt(max(len(scores) - 1, 1))
        means, errors = (
            dict(zip(("l1", "ssim", "kl"), values.round(5).tolist(), strict=False))
            for values in (np.mean(scores, 0), standard_errors)
        )
        return cls(l1=means["l1"], ssim=means["ssim"], kl=means.get("kl"), standard_errors=errors)


class PredictionMetrics(VersionedMetadata):
    """The metrics of all predictors on one dataset, with example frames for the report."""

    starts: int
    horizon: int
    predictors: dict[str, HorizonMetrics]
    novelty: float
    """The mean novelty of the first step of the recipe's search."""
    strip_steps: list[int]
    strips: list[dict[str, str]]

    def get_metrics(self) -> dict[str, Any]:
        """Return the numeric fields, and the search's fraction of the attainable SSIM gain."""
        ssim, lower_bound, upper_bound = (
            self.predictors[name].ssim[-1] for name in ("search", "last_frame", "reconstruction")
        )
        gap_closed = (ssim - lower_bound) / (upper_bound - lower_bound) if upper_bound > lower_bound else None
        metrics = self.model_dump(include={"starts", "horizon", "predictors", "novelty"})
        return metrics | {"ssim_gap_closed": gap_closed}


@dataclass(frozen=True)
class PredictionSample:
    """Context frames followed by target frames, and the actions between successive frames."""

    frames: Frames
    actions: Actions


def evaluate_predictors(
    agent: SearchAgent, episodes: FrameDataset, horizon: int, sample_count: int, seed: int
) -> ProgressGenerator[PredictionMetrics]:
    """Score every predictor `horizon` steps ahead, on up to `sample_count` sequences of `episodes`."""
    scores: dict[str, list[list[FloatArray]]] = {}
    strip_steps = np.unique(np.linspace(horizon, 1, _FRAMES_PER_STRIP).round().astype(int))
    strips: list[dict[str, str]] = []
    novelties = []
    for sample in sample_sequences(episodes, horizon, sample_count, seed):
        frames = agent.encoder.resize_frames(sample.frames)
        target_frames = frames[CONTEXT_FRAME_COUNT:]
        encoded = agent.encoder.encode(sample.frames)
        context = encoded[:CONTEXT_FRAME_COUNT]
        targets = encoded[CONTEXT_FRAME_COUNT:]
        predict = partial(
            _run_predictors, context=context, actions=sample.actions, config=agent.search_config
        )
        memory_name = agent.select_memory(context, sample.actions)
        latents, novelty = agent.executor.call_models([(memory_name, predict)])[0]
        latents |= {"last_frame": context[[-1] * horizon], "reconstruction": targets}
        decoded = {
            name: agent.decode_latents(predicted.mean, memory_name) for name, predicted in latents.items()
        }
        decoded["last_frame"] = frames[[CONTEXT_FRAME_COUNT - 1] * horizon]
        for name, predicted_frames in decoded.items():
            divergence = [] if targets.std is None else [compute_kl_divergence(latents[name], targets)]
            scores.setdefault(name, []).append(
                [*compare_frames(predicted_frames, target_frames), *divergence]
            )
        if len(strips) < _STRIP_COUNT:
            videos = {"real": target_frames} | decoded
            strips.append({name: encode_strip_uri(video[strip_steps - 1]) for name, video in videos.items()})
        novelties.append(novelty)
        yield 1
    # An implanted memory has no PlaNet, and a mean over a subset of the samples would not be comparable.
    predictors = {
        name: HorizonMetrics.from_scores(values)
        for name, values in scores.items()
        if len(values) == len(novelties)
    }
    return PredictionMetrics(
        starts=len(novelties),
        horizon=horizon,
        predictors=predictors,
        novelty=float(np.mean(novelties)),
        strip_steps=strip_steps.tolist(),
        strips=strips,
    )


def compare_frames(predicted: Frames, real: Frames) -> tuple[FloatArray, FloatArray]:
    """Return L1 (0 to 1) and SSIM (7×7 windows) for each pair of uint8 frames in `predicted` and `real`."""
    predicted_images = predicted.astype(np.float32) / 255
    real_images = real.astype(np.float32) / 255
    ssim = [
        structural_similarity(*pair, data_range=1, channel_axis=2)
        for pair in zip(predicted_images, real_images, strict=True)
    ]
    return np.abs(predicted_images - real_images).mean((1, 2, 3), dtype=np.float64), np.array(
        ssim, np.float64
    )


def sample_sequences(
    episodes: FrameDataset, horizon: int, count: int, seed: int
) -> Iterator[PredictionSample]:
    """Yield up to `count` random sequences of `episodes`, each of the context frames and `horizon` more."""
    steps = episodes.load_sorted_steps()
    length = CONTEXT_FRAME_COUNT + horizon
    valid_starts = np.flatnonzero(steps.episode[length - 1 :] == steps.episode[: 1 - length])
    if not len(valid_starts):
        raise BadInput(
            f"{episodes.path} has no episode of the {length} steps that a horizon of {horizon} needs"
        )
    starts = np.random.default_rng(seed).permutation(valid_starts)[:count]
    batch_size = max(_BYTES_PER_BATCH // (length * math.prod(episodes.shape)), 1)
    for batch in np.split(starts, range(batch_size, len(starts), batch_size)):
        rows = batch[:, None] + np.arange(length)
        yield from map(
            PredictionSample, episodes.read_frames(steps, rows), steps.action[rows[:, :-1]], strict=True
        )


def _run_predictors(
    model: MemoryWorldModel, context: Latents, actions: Actions, config: SearchConfig
) -> tuple[dict[str, Latents], float]:
    """Predict with `config`, Rollout, Replay-L2, Replay-KL and PlaNet. Also return step 1's novelty."""
    actions = conform_actions(actions, model.memory.action, len(actions))
    past_actions = actions[: CONTEXT_FRAME_COUNT - 1]
    future_actions = actions[CONTEXT_FRAME_COUNT - 1 :]
    paper_methods = ["rollout", "l2"] if context.std is None else ["rollout", "l2", "kl"]
    variants = {"search": config} | {kind: config.model_copy(update={"kind": kind}) for kind in paper_methods}
    rollouts = {
        name: model.predict_latents(context, future_actions, len(future_actions), variant)
        for name, variant in variants.items()
    }
    latents = {name: rollout.latents[0] for name, rollout in rollouts.items()}
    if model.planet:
        latents["planet"] = model.planet.predict_latents(
            context[None], past_actions[None], future_actions[None]
        )[0]
    return latents, float(rollouts["search"].novelty[0, 0])
