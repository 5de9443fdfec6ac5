"""Runs one episode on the server, and streams each step to the web page."""

import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from wormi_ray.cluster.env_actor import start_environment_actor
from wormi_ray.data.actions import convert_to_json
from wormi_ray.data.image_codec import encode_png
from wormi_ray.rollout.agent import Policy
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.serving.agent_service import AgentService
from wormi_ray.serving.schemas import Watch

_PREDICTION_HORIZON = 10


async def stream_episode(
    service: AgentService, env_factory: EnvironmentFactory, body: Watch
) -> AsyncIterator[str]:
    """Run the episode that `body` specifies. Yield a JSON line for each step, then one for the outcome."""
    try:
        async for event in _generate_events(service, env_factory, body):
            yield json.dumps(event) + "\n"
    except Exception as error:  # The HTTP status has already been sent.
        yield json.dumps({"error": str(getattr(error, "cause", error))}) + "\n"


async def _generate_events(
    service: AgentService, env_factory: EnvironmentFactory, body: Watch
) -> AsyncIterator[dict[str, Any]]:
    agent: Any = service  # A policy whose decisions are supplied reads only the agent's `window`.
    policy = Policy(agent, body.exclude)
    episode_return = 0.0
    done = False
    with start_environment_actor() as env:
        observation, info = await env.reset.remote(env_factory, body.seed)
        won = info.get("won")
        while not done:
            context_frames = None
            steps: list[dict[str, Any]] = []
            while not done and len(steps) < (_PREDICTION_HORIZON if service.window else 1):
                request = policy.build_request(observation, info)
                context_frames = context_frames or request.observations
                decision = request.get_planned_decision() or await service.decide(request)
                previous_observation = observation
                action = policy.commit_decision(request, decision)
                observation, reward, terminated, truncated, info = await env.step.remote(action)
                episode_return += float(reward)
                done = terminated or truncated
                won = info.get("won", won)
                observation_fields = (
                    {"frame": encode_png(observation)}
                    if service.window
                    else {"observation": previous_observation}
                )
                steps.append(
                    {
                        **observation_fields,
                        "action": convert_to_json(decision.action),
                        "world_models": [asdict(world_model) for world_model in decision.world_models],
                        "return": episode_return,
                    }
                )
            if context_frames and service.window and service.recipe.encoder.has_decoder:  # type: ignore[attr-defined]
                await _add_predicted_frames(service, context_frames, steps, body.exclude)
            for step in steps:
                yield step
    yield {"won": won, "observation": None if service.window else observation}


async def _add_predicted_frames(
    service: AgentService, context_frames: Sequence[Any], steps: list[dict[str, Any]], exclude: Sequence[str]
) -> None:
    """Add to each of `steps` its frame as predicted open-loop from `context_frames` and the actions."""
    actions = [step["action"] for step in steps]
    prediction = await service.call_agent(
        lambda agent: agent.predict(context_frames, actions, exclude=exclude)
    )
    for horizon, (step, frame) in enumerate(zip(steps, prediction.frames, strict=True), start=1):
        step |= {"imagined": encode_png(frame), "ahead": horizon}
