"""The search agent: retrieve K memories by their prototypes, and act from the one with the nearest frame."""

import hashlib
from collections.abc import Collection, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache
from gymnasium import Space
from threadpoolctl import ThreadpoolController

from wormi_ray.data.actions import Actions, conform_actions
from wormi_ray.data.frame_dataset import Frames, check_frame
from wormi_ray.knn.latents import FloatArray, Latents
from wormi_ray.library.executor import ModelExecutor
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.rollout.agent import (
    DEFAULT_CACHED_EPISODE_COUNT,
    Decision,
    DecisionRequest,
    Policy,
    RetrievedWorldModel,
)
from wormi_ray.search.config import MAX_HORIZON, CemConfig, PlannerConfig, SearchConfig
from wormi_ray.search.encoders import Encoder
from wormi_ray.search.memory import Memory
from wormi_ray.search.planners.stuck_recovery import plan_recovery
from wormi_ray.search.planners.voting import plan_actions
from wormi_ray.search.predictors.nearest_neighbor import CONTEXT_FRAME_COUNT, LatentRollout, predict_latents
from wormi_ray.utils.errors import BadInput, prefix_errors


class DynamicsModel(Protocol):
    """A baseline that is trained on a memory's latents."""

    def predict_latents(self, context: Latents, past_actions: Actions, actions: Actions) -> Latents: ...

    def plan_actions(
        self, context: Latents, past_actions: Actions, horizon: int, cem: CemConfig
    ) -> list[Any]: ...


@dataclass(frozen=True)
class MemoryWorldModel:
    """One world model of the library, in this process or in an actor."""

    memory: Memory
    planet: DynamicsModel | None
    mean_residual: FloatArray | None = None

    def compute_nearest_distances(self, queries: Latents) -> FloatArray:
        """Return the L2 distance from each of `queries` [queries, latent_dim] to its nearest row."""
        return self.memory.search(queries, 1).distances[:, 0]

    def plan_actions(
        self,
        context: Latents,
        past_actions: Sequence[Any],
        config: PlannerConfig,
        reference: Latents | None = None,
    ) -> list[Any]:
        """Plan from `context` [frames, latent_dim] and `past_actions`, each with the latest last.

        Stuck recovery compares the latest frame with `reference`, which is `reflex.patience` steps old.
        """
        memory = self.memory
        history = memory.action[:0]
        if len(past_actions):
            with prefix_errors("actions"):
                history = conform_actions(list(past_actions), memory.action, len(past_actions))
        if config.reflex and reference:
            plan = plan_recovery(reference[0], context[-1], history, memory.mean_step_distance, config.reflex)
            if plan:
                return plan
        history = history[1 - CONTEXT_FRAME_COUNT :]
        if config.kind != "planet":
            return plan_actions(memory, context, history, config)
        if not self.planet:
            raise BadInput(
                "planner.kind is planet, but a memory has no PlaNet: "
                "`wormi run` trains one if planet.steps is above 0"
            )
        return self.planet.plan_actions(context, history, config.horizon, config.cem)[: config.executed]

    def get_action_error(self, actions: Any) -> str | None:
        """Return why `actions` don't fit this memory, or None. Imported tasks may differ in their actions."""
        try:
            conform_actions(actions, self.memory.action, len(actions))
        except BadInput as error:
            return str(error)
        return None

    def predict_latents(
        self, context: Latents, actions: Any, horizon: int, config: SearchConfig
    ) -> LatentRollout:
        """Predict `horizon` steps after `context` [frames, latent_dim], given `actions` [horizon] or None."""
        action_batch = (
            None if actions is None else conform_actions(actions, self.memory.action, horizon)[None]
        )
        return predict_latents(self.memory, context[None], action_batch, horizon, config)


@dataclass(frozen=True)
class Prediction:
    """Predicted frames, with measures of their reliability and the name of the memory that made them."""

    frames: Frames  # [horizon, 64, 64, 3]
    novelty: FloatArray  # [horizon]: the distance to the best match, in mean step distances
    action_found: Any  # [horizon]: False where no similar stored step executed the action
    world_model: str


class SearchAgent:
    """Acts and predicts by search in memories. A decision depends only on its request. Not thread-safe."""

    def __init__(
        self,
        encoder: Encoder,
        retriever: PrototypeRetriever,
        executor: ModelExecutor,
        search_config: SearchConfig,
        planner_config: PlannerConfig,
        episode_batch_size: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> None:
        self.encoder = encoder
        self.executor = executor
        self.search_config = search_config
        self._retriever = retriever
        self._planner_config = planner_config
        self._thread_pools = ThreadpoolController().select(threading_layer="pthreads")  # NumPy's BLAS
        recovery = planner_config.reflex
        self.window = max(CONTEXT_FRAME_COUNT, recovery.patience + 1 if recovery else 0)
        cache_size = 2 * episode_batch_size * self.window
        self._latent_cache: LRUCache[tuple[Any, bytes], Latents] = LRUCache(cache_size)

    def policy(self, exclude: Sequence[str] = (), action_space: Space[Any] | None = None) -> Policy:
        """Return a policy for one episode, without the memories named in `exclude`.

        With an `action_space`, each action has its shape and dtype, however the memories store them.
        """
        return Policy(self, exclude, action_space)

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        """Return one decision for each of `requests`."""
        # On matrices this small, additional BLAS threads only busy-wait.
        with self._thread_pools.limit(limits=1, user_api="blas"):
            return [self._decide_request(request) for request in requests]

    def predict(
        self,
        frames: Sequence[Frames],
        actions: Sequence[Any] | None = None,
        horizon: int = 20,
        exclude: Sequence[str] = (),
    ) -> Prediction:
        """Predict what follows `frames`, each uint8 [height, width, 3], with the latest last.

        Returns one frame for each of `actions`, or `horizon` frames if `actions` is None. The memories named
        in `exclude` are not used.
        """
        if not isinstance(actions, Sized | None):
            raise BadInput(f"actions is a list with one action for each predicted step, not {actions!r}")
        horizon = horizon if actions is None else len(actions)
        if not 0 < horizon <= MAX_HORIZON:
            raise BadInput(f"horizon (or the length of actions) is {horizon}, expected 1 to {MAX_HORIZON}")
        context = self._encode_frames(frames[-CONTEXT_FRAME_COUNT:])
        name = self.select_memory(context, actions, exclude)
        predict = partial(
            MemoryWorldModel.predict_latents,
            context=context,
            actions=actions,
            horizon=horizon,
            config=self.search_config,
        )
        rollout = self.executor.call_models([(name, predict)])[0]
        predicted_frames = self.decode_latents(rollout.latents.mean[0], name)
        return Prediction(predicted_frames, rollout.novelty[0], rollout.action_found[0], name)

    def decode_latents(self, mean: FloatArray, world_model: str) -> Frames:
        """Decode `mean` [..., latent_dim] to frames [..., 64, 64, 3], with `world_model`'s mean residual."""
        mean_residual = self.executor.call_models([(world_model, attrgetter("mean_residual"))])[0]
        return self.encoder.decode(mean, mean_residual)

    def plan_open_loop(
        self, frames: Sequence[Frames], horizon: int, exclude: Sequence[str] = ()
    ) -> Sequence[Any]:
        """Plan `horizon` actions after `frames` in the paper's open loop, whatever `planner.kind` is."""
        context = self._encode_frames(frames[-CONTEXT_FRAME_COUNT:])
        config = PlannerConfig(
            kind="open_loop", search=self._planner_config.search, k=self.search_config.k, horizon=horizon
        )
        plan = partial(MemoryWorldModel.plan_actions, context=context, past_actions=(), config=config)
        return self.executor.call_models([(self.select_memory(context, None, exclude), plan)])[0]

    def select_memory(self, context: Latents, actions: Any, exclude: Sequence[str] = ()) -> str:
        """Return the name of the best memory for `context` among those that accept `actions`."""
        names = [] if actions is None else self._retriever.names
        get_error = partial(MemoryWorldModel.get_action_error, actions=actions)
        errors = self.executor.call_models([(name, get_error) for name in names])
        if errors and all(errors):
            raise BadInput(f"actions: {errors[0]}")
        incompatible = [name for name, error in zip(names, errors, strict=True) if error]
        retrieved = self._retrieve_memories(context, [*exclude, *incompatible])
        return self._find_nearest_memory(list(retrieved), context)

    def _find_nearest_memory(self, names: Sequence[str], context: Latents) -> str:
        """Return the one of `names` that holds the frame nearest to the latest of `context`."""
        if len(names) == 1:
            return names[0]
        compute_distances = partial(MemoryWorldModel.compute_nearest_distances, queries=context[-1:])
        return names[int(np.argmin(self.executor.call_models([(name, compute_distances) for name in names])))]

    def _decide_request(self, request: DecisionRequest) -> Decision:
        if planned_decision := request.get_planned_decision():
            return planned_decision
        frames = request.observations
        recovery = self._planner_config.reflex
        context = self._encode_frames(frames[-CONTEXT_FRAME_COUNT:])
        reference = None
        if recovery and len(frames) > recovery.patience:
            reference = self._encode_frames([frames[-1 - recovery.patience]])
        retrieved = self._retrieve_memories(context, request.exclude)
        nearest_name = self._find_nearest_memory(list(retrieved), context)
        plan = partial(
            MemoryWorldModel.plan_actions,
            context=context,
            past_actions=request.actions[1 - self.window :],
            config=self._planner_config,
            reference=reference,
        )
        action, *remaining_actions = self.executor.call_models([(nearest_name, plan)])[0]
        world_models = [
            RetrievedWorldModel(name, distance, attention=float(name == nearest_name))
            for name, distance in retrieved.items()
        ]
        return Decision(action, world_models, remaining_actions)

    def _retrieve_memories(self, context: Latents, exclude: Collection[str] = ()) -> dict[str, float]:
        return self._retriever.find_nearest(Prototypes(context.mean, np.ones(len(context))), exclude)

    def _encode_frames(self, frames: Sequence[Frames]) -> Latents:
        if not len(frames):
            raise BadInput("frames is empty, expected at least one frame")
        return Latents.from_parts([self._encode_frame(check_frame(frame)) for frame in frames])

    def _encode_frame(self, frame: Frames) -> Latents:
        # Unbatched: rounding in a batch depends on the other frames, which could change a near tie.
        key = (frame.shape, hashlib.sha256(frame.tobytes()).digest())
        if key not in self._latent_cache:
            self._latent_cache[key] = self.encoder.encode(frame[None])
        return self._latent_cache[key]
