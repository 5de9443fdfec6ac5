"""Batched evaluation: concurrent episodes, with one `agent.decide` call per step."""

import operator
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from wormi_ray.data.image_codec import encode_video_uri
from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.rollout.agent import Agent, Decision, DecisionRequest, Policy
from wormi_ray.rollout.environment import EnvironmentFactory, reset_env
from wormi_ray.utils.progress import ProgressGenerator


def _compute_checksum(observation: Any, checksum: int = 0) -> int:
    """Extend the CRC-32 `checksum` with `observation`, a string or an array."""
    content = observation.encode() if isinstance(observation, str) else observation.tobytes()
    return zlib.crc32(content, checksum)


def _get_task_id(env: Any, info: Mapping[str, Any], seed: int) -> str:
    """Return `info["task_id"]`, or else `seed`, modulo the number of tasks if `env` lists them."""
    task_count = operator.length_hint(getattr(env.unwrapped, "task_ids", None))
    return str(info.get("task_id", seed % task_count if task_count else seed))


class _Rollout:
    """The state of one episode in progress."""

    def __init__(self, agent: Agent, env: Any, seed: int, video_seeds: Collection[int]) -> None:
        self.env = env
        self._seed = seed
        self._policy = Policy(agent)
        self._return = 0.0
        observation, info = reset_env(env, seed)
        self.request: DecisionRequest = self._policy.build_request(observation, info)
        self._won: bool | None = info.get("won")
        self._is_text = isinstance(observation, str)
        self._initial_checksum = _compute_checksum(observation)
        self._trajectory_checksum = self._initial_checksum
        self._frames = [self.request.observations[0]] if seed in video_seeds and not self._is_text else []

    def step(self, decision: Decision) -> EpisodeResult | None:
        """Apply `decision`. Return the episode's result if it has ended, and otherwise None."""
        observation, reward, terminated, truncated, info = self.env.step(
            self._policy.commit_decision(self.request, decision)
        )
        self._return += float(reward)
        self._won = info.get("won", self._won)
        for part in (observation, f"{reward} {self._won}"):
            self._trajectory_checksum = _compute_checksum(part, self._trajectory_checksum)
        self.request = self._policy.build_request(observation, info)
        if self._frames:
            self._frames.append(self.request.observations[-1])
        return self._build_outcome(info) if terminated or truncated else None

    def _build_outcome(self, info: Mapping[str, Any]) -> EpisodeResult:
        """Build the episode's outcome from the `info` of its last step."""
        step_limit = self.env.spec.max_episode_steps
        has_subgoals = "subgoals_done" in info and info.get("subgoals_total")
        retrieved = [model for decision in self._policy.decisions for model in decision.world_models]
        retrieval_counts = Counter(model.name for model in retrieved)
        return EpisodeResult(
            seed=self._seed,
            task_id=_get_task_id(self.env, info, self._seed),
            task_type=str(info.get("task_type", "all")),
            won=self._won,
            subgoal_rate=info["subgoals_done"] / info["subgoals_total"] if has_subgoals else self._won,
            episode_return=self._return,
            pending_steps=step_limit if self._won is False else len(self._policy.decisions),
            step_limit=step_limit,
            start=self._initial_checksum,
            trajectory_checksum=self._trajectory_checksum,
            retrievals=retrieval_counts,
            attention={
                name: sum(model.attention for model in retrieved if model.name == name)
                for name in retrieval_counts
            },
            observations=list(self.request.observations) if self._is_text else [],
            decisions=self._policy.decisions if self._is_text else [],
            film=encode_video_uri(self._frames) if self._frames else None,
        )


def evaluate_episodes(
    agent: Agent,
    env_factory: EnvironmentFactory,
    seeds: Sequence[int],
    batch_size: int,
    video_seeds: Collection[int] = (),
) -> ProgressGenerator[list[EpisodeResult]]:
    """Run one episode for each of `seeds`, `batch_size` at a time, yielding 1 per finished episode.

    A finished episode is replaced in the batch by the next seed. The results are in order of completion, and
    those of `video_seeds` include a video if the observations are frames.
    """
    pending_seeds = list(reversed(seeds))
    outcomes = []
    with ExitStack() as stack:
        envs = [stack.enter_context(env_factory.make()) for _ in seeds[:batch_size]]
        active = [_Rollout(agent, env, pending_seeds.pop(), video_seeds) for env in envs]
        while active:
            batch = active
            active = []
            for rollout, decision in zip(
                batch, agent.decide([rollout.request for rollout in batch]), strict=True
            ):
                if (outcome := rollout.step(decision)) is None:
                    active.append(rollout)
                    continue
                outcomes.append(outcome)
                if pending_seeds:
                    active.append(_Rollout(agent, rollout.env, pending_seeds.pop(), video_seeds))
                yield 1
    return outcomes
