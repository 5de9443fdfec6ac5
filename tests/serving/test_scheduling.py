"""Request ordering, rejection and cancellation in an in-process `AgentService`."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import wormi_ray
from wormi_ray.data.image_codec import encode_png
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.serving import decision_queue, routes, schemas
from wormi_ray.serving.agent_service import AgentService
from wormi_ray.utils.errors import BadInput

COMMANDS = ["go barn", "go coop", "go dock"]
SHORT_REQUEST = DecisionRequest(["farm. fetch hay"], [], COMMANDS)
LONG_REQUEST = DecisionRequest(["farm. fetch hay", *["you see hay"] * 50], ["go barn"] * 50, COMMANDS)


@pytest.fixture(autouse=True)
def disable_batching(monkeypatch):
    """Replace `serve.batch`, which needs a replica. The tests over HTTP cover it."""
    monkeypatch.setattr(
        "wormi_ray.serving.agent_service.batch_calls", lambda submit: lambda item: submit([item])
    )


def load_service(run, placement="fused"):
    service = AgentService("errands", str(run), {"placement": placement}, 1)
    service._agent.limits = replace(service._agent.limits, chunk_tokens=8)
    return service


async def start_long_request(service):
    """Return the task of a long request, once its first chunk has run."""
    task = asyncio.create_task(service.decide(LONG_REQUEST))
    while not await service.call_agent(lambda agent: agent._active_episodes):
        assert not task.done(), task.result()
    return task


@pytest.mark.parametrize("placement", ["fused", "actors"])
def test_short_request_completes_during_long_prefill(cluster, implanting_run, placement):
    service = load_service(implanting_run, placement)

    async def decide_both():
        long_task = await start_long_request(service)
        short_decision = await service.decide(SHORT_REQUEST)
        assert not long_task.done()
        return [short_decision, await long_task]

    with service._actor_stack:
        actual = asyncio.run(decide_both())
    for decision, expected in zip(
        actual, wormi_ray.load(implanting_run).decide([SHORT_REQUEST, LONG_REQUEST]), strict=True
    ):
        assert decision.action == expected.action
        assert [vars(model) for model in decision.world_models] == [
            pytest.approx(vars(model), abs=1e-4) for model in expected.world_models
        ]


def test_long_request_restarts_when_the_library_changes(cluster, run_copy):
    service = load_service(run_copy)

    async def decide_during_removal():
        long_task = await start_long_request(service)
        shutil.move(run_copy / "library" / "farm", run_copy / "removed")
        return await long_task

    assert {model.name for model in asyncio.run(decide_during_removal()).world_models} == {"port", "mine"}


def test_canceled_request_is_dropped_before_its_prefill_ends(cluster, implanting_run):
    service = load_service(implanting_run)

    async def cancel_long():
        (await start_long_request(service)).cancel()
        await service.decide(SHORT_REQUEST)
        return await service.call_agent(lambda agent: (len(service._queue), agent._cache.token_count))

    queued_count, cached_count = asyncio.run(cancel_long())
    assert queued_count == 0 and 0 < cached_count < 20


def test_requests_are_rejected_when_limits_are_exceeded(cluster, implanting_run, monkeypatch):
    monkeypatch.setattr(decision_queue, "MAX_QUEUED_LONG_REQUESTS", 2)
    monkeypatch.setenv("WORMI_CACHE_TOKENS", "450")
    service = load_service(implanting_run)
    too_long = DecisionRequest(["fetch" + " hay" * 480], [], COMMANDS)  # within the model's context

    async def decide_all():
        calls = [service.decide(request) for request in (*[LONG_REQUEST] * 4, too_long, SHORT_REQUEST)]
        return await asyncio.gather(*calls, return_exceptions=True)

    *accepted, overflow, oversized, short_decision = asyncio.run(decide_all())
    assert len({decision.action for decision in accepted}) == 1 and short_decision.action == "go barn"
    assert isinstance(overflow, decision_queue.ServiceUnavailableError)
    assert isinstance(oversized, BadInput) and "at most 450" in str(oversized)


@pytest.mark.parametrize(("side", "horizon"), [(1500, 1), (64, 1000)])
def test_large_frame_requests_are_serialized_without_blocking_small_ones(side, horizon):
    service = SimpleNamespace(large_request_lock=asyncio.Lock())
    events = []

    async def hold_frames(name, side, horizon):
        body = schemas.Predict(frames=[encode_png(np.zeros((side, side, 3), np.uint8))])
        async with routes._admit_frames(service, body, horizon) as frames:
            events.append((name, frames[0].shape[0]))
            await asyncio.sleep(0)
            events.append((name, "done"))

    async def hold_all():
        await asyncio.gather(
            hold_frames("first", side, horizon),
            hold_frames("second", side, horizon),
            hold_frames("small", 64, 1),
        )

    asyncio.run(hold_all())
    assert events.index(("small", "done")) < events.index(("second", side))
    assert events.index(("first", "done")) < events.index(("second", side))
