"""Recorded episodes of a language agent, so that every baseline receives the same requests."""

import itertools
import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import wormi_ray
from benchmarks.speed.decision_peers import Prompt
from wormi_ray.implanting.data.formatting import EpisodeFormatter
from wormi_ray.implanting.retrieval import compute_priors
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import Decision, DecisionRequest, Policy


@dataclass(frozen=True)
class ReplayStep:
    """One recorded decision: the agent's request, the baselines' prompt, and the chosen command."""

    request: DecisionRequest
    prompt: Prompt
    command: str


ReplayEpisode = Sequence[ReplayStep]


class Replays:
    """Records episodes of the run in `directory`, with `settings` as overrides."""

    def __init__(self, directory: Path, **settings: Any) -> None:
        self.run = RunDirectory(directory)
        self.settings = {"decoding.temperature": 0} | settings  # greedy, like the baselines
        self.recipe = self.run.load_recipe(self.settings)
        self.agent = wormi_ray.load(directory, self.settings)
        self.environment = get_checked_environment(
            self.recipe, self.recipe.get_split_args(next(iter(self.recipe.evaluation.splits)))
        )

    def record_episodes(self, episode_count: int, step_count: int) -> list[ReplayEpisode]:
        """Record the agent's first `step_count` steps of `episode_count` episodes.

        An episode keeps its first K world models, so no baseline has to fill another model's cache.
        """
        recorded: list[ReplayEpisode] = []
        with self.environment.make() as env:
            for seed in itertools.count():
                observation, info = env.reset(seed=seed)
                first_decision = self.agent.decide([Policy(self.agent).build_request(observation, info)])[0]
                retrieved_names = sorted(model.name for model in first_decision.world_models)
                policy = self.agent.policy(sorted(set(self.run.get_world_models()) - set(retrieved_names)))
                episode = []
                done_flags = []
                priors = []
                while len(episode) < step_count and not any(done_flags):
                    request = policy.build_request(observation, info)
                    (decision,) = self.agent.decide([request])
                    distances = {model.name: model.distance for model in decision.world_models}
                    priors.append(compute_priors(distances, self.recipe.retrieval.sharpness))
                    command = policy.commit_decision(request, decision)
                    episode.append(
                        ReplayStep(request, self._build_prompt(request, retrieved_names, priors), command)
                    )
                    observation, _, *done_flags, info = env.step(command)
                if len(episode) == step_count:
                    recorded.append(episode)
                if len(recorded) == episode_count:
                    break
        return recorded

    def record_random_requests(self, seed: int, step_count: int) -> list[DecisionRequest]:
        """Record `step_count` requests under random commands, since the agent would finish much earlier."""
        rng = random.Random(seed)
        policy = Policy(self.agent)
        requests = []
        with self.environment.make() as env:
            observation, info = env.reset(seed=seed)
            for _ in range(step_count):
                requests.append(policy.build_request(observation, info))
                command = policy.commit_decision(
                    requests[-1], Decision(rng.choice(info["admissible_commands"]))
                )
                observation, *_, info = env.unwrapped.step(command)
        return requests

    def _build_prompt(
        self, request: DecisionRequest, world_models: list[str], priors: Sequence[tuple[float, ...]]
    ) -> Prompt:
        tokenizer = get_tokenizer(self.recipe.composer.reasoner)
        formatter = EpisodeFormatter.from_history(
            self.environment.transcript, request.observations, request.actions
        )
        options = {
            tokenizer.encode(formatter.format_command(command)): command
            for command in sorted(request.admissible_commands)
        }
        segments = [tokenizer.encode(segment) for segment in formatter.segments]
        token_priors = [priors[index // 2] for index, segment in enumerate(segments) for _ in segment]
        previous_commands = segments[1::2]
        penalties = {
            option: self.recipe.decoding.repetition_penalty * previous_commands.count(option)
            for option in options
        }
        return Prompt(
            tokenizer.encode_segments(formatter.segments),
            options,
            penalties,
            world_models,
            [priors[0], *token_priors],
        )


def make_uncached_requests(episodes: Sequence[ReplayEpisode]) -> list[list[DecisionRequest]]:
    """Return the requests of `episodes` under new episode ids, which no cache contains."""
    names = [uuid.uuid4().hex for _ in episodes]
    return [
        [replace(step.request, episode=name) for step in episode]
        for name, episode in zip(names, episodes, strict=True)
    ]


def decide_episodes(agent: Any, episodes: Sequence[ReplayEpisode]) -> list[list[str]]:
    """Decide `episodes` as one batch per step. Return the actions, [step_count, episode_count]."""
    return [
        [decision.action for decision in agent.decide(requests)]
        for requests in zip(*make_uncached_requests(episodes), strict=True)
    ]


def get_commands(episodes: Sequence[ReplayEpisode]) -> list[list[str]]:
    """Return the recorded commands, [step_count, episode_count]."""
    return [[step.command for step in steps] for steps in zip(*episodes, strict=True)]
