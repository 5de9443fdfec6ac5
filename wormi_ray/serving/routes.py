"""The FastAPI application and its routes. The route functions' names appear in the OpenAPI schema."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from wormi_ray.data.actions import convert_to_json
from wormi_ray.data.frame_dataset import Frames
from wormi_ray.data.image_codec import encode_png
from wormi_ray.library.archive import MAX_ARCHIVE_BYTES
from wormi_ray.pipeline.environments import get_split_environment
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.serving import schemas
from wormi_ray.serving.agent_service import AgentService
from wormi_ray.serving.auth import AuthMiddleware
from wormi_ray.serving.decision_queue import ServiceUnavailableError
from wormi_ray.serving.episode_stream import stream_episode
from wormi_ray.serving.library_updates import implant_archive, remove_world_model
from wormi_ray.utils.errors import BadInput, prefix_errors

MAX_EPISODE_STREAMS = 2
_MAX_SMALL_REQUEST_PIXELS = 2**20
_MAX_SMALL_REQUEST_HORIZON = 50
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'"
)

site_router = APIRouter(include_in_schema=False)
api_router = APIRouter(prefix="/v1")


def create_app(services: Mapping[str, AgentService], token_hash: bytes | None) -> FastAPI:
    """Create the application for `services`, keyed by agent name. `token_hash` enables bearer tokens."""
    app = FastAPI(title="wormi-ray", redoc_url=None)
    app.state.services = services
    app.state.stream_semaphore = asyncio.Semaphore(MAX_EPISODE_STREAMS)
    app.include_router(site_router)
    # HTTPBearer only documents the scheme in /docs. AuthMiddleware enforces it.
    app.include_router(api_router, dependencies=[Depends(HTTPBearer(auto_error=False))] if token_hash else [])
    app.add_middleware(_limit_body_size)
    app.add_middleware(AuthMiddleware, token_hash=token_hash)
    for error_type in (BadInput, RequestValidationError, ServiceUnavailableError):
        app.add_exception_handler(error_type, _handle_error)
    return app


def _limit_body_size(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = MAX_ARCHIVE_BYTES if scope.get("method") == "PUT" else schemas.MAX_BODY_BYTES
        content_length = dict(scope.get("headers", ())).get(b"content-length", b"")
        if content_length.isdigit() and int(content_length) > max_bytes:
            detail = f"body: expected at most {max_bytes >> 20} MiB, got {int(content_length)} bytes"
            await JSONResponse({"detail": detail}, 413)(scope, receive, send)
        else:
            await RequestBodyLimitMiddleware(app, max_bytes)(scope, receive, send)

    return handle_request


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        detail = schemas.format_validation_error(error.errors()[0])
    else:
        detail = str(error)
    return JSONResponse({"detail": detail[:1000]}, 503 if isinstance(error, ServiceUnavailableError) else 422)


async def _get_service(agent: str, request: Request) -> AgentService:
    if agent not in (services := request.app.state.services):
        raise HTTPException(404, f"agent: expected one of {', '.join(services)}")
    return services[agent]


ServiceDependency = Annotated[AgentService, Depends(_get_service)]


@site_router.get("/healthz")
async def health() -> dict[str, bool]:
    return {"ready": True}


@site_router.get("/")
async def page() -> Response:
    headers = {"content-security-policy": _CONTENT_SECURITY_POLICY}
    return Response((_STATIC_DIRECTORY / "index.html").read_bytes(), 200, headers, "text/html")


@site_router.get("/page.js")
async def script() -> Response:
    return Response((_STATIC_DIRECTORY / "page.js").read_bytes(), media_type="text/javascript")


@site_router.get("/page.css")
async def style() -> Response:
    return Response((_STATIC_DIRECTORY / "page.css").read_bytes(), media_type="text/css")


@api_router.get("/agents")
async def agents(request: Request) -> dict[str, Any]:
    """Describe every agent."""
    return {"agents": [await service.describe_agent() for service in request.app.state.services.values()]}


@api_router.get("/agents/{agent}")
async def agent(service: ServiceDependency) -> dict[str, Any]:
    """Describe one agent and its library."""
    return await service.describe_agent()


@api_router.post("/agents/{agent}/act", response_model_exclude_none=True)
async def act(service: ServiceDependency, call: Annotated[schemas.Act, Body()]) -> schemas.Acted:
    """Choose the next action from an episode's full text history, or from its most recent frames."""
    if isinstance(call, schemas.TextAct):
        _check_modality(service, "text", "frames: this agent requires `frames`, not `observations`")
        request = DecisionRequest(call.observations, call.actions, call.admissible_commands, call.exclude)
        decision = await service.decide(request)
        return schemas.Acted(action=decision.action, world_models=list(decision.world_models))
    _check_modality(service, "frames", "observations: this agent requires `observations`, not `frames`")
    async with _admit_frames(service, call, call.horizon or 1) as frames:
        decision = await service.decide(DecisionRequest(frames, call.actions or (), exclude=call.exclude))
        plan = [decision.action, *decision.plan]
        committed_count = len(plan)
        horizon = call.horizon or committed_count
        if horizon > committed_count:
            open_loop_plan = await service.call_agent(
                lambda agent: agent.plan_open_loop(frames, horizon, call.exclude)
            )
            plan = [*plan, *open_loop_plan[committed_count:]]
    return schemas.Acted(
        action=convert_to_json(decision.action),
        world_models=list(decision.world_models),
        plan=convert_to_json(plan[:horizon]),
        committed=min(committed_count, horizon),
    )


@api_router.post("/agents/{agent}/predict")
async def predict(service: ServiceDependency, call: schemas.Predict) -> schemas.Predicted:
    """Predict one frame for each action, as a base64 PNG."""
    _check_modality(service, "frames", "agent: only an agent that observes frames can predict them")
    async with _admit_frames(service, call, len(call.actions or ()) or call.horizon) as frames:
        prediction = await service.call_agent(
            lambda agent: agent.predict(frames, call.actions, call.horizon, call.exclude)
        )
        encoded_frames = await asyncio.to_thread(lambda: list(map(encode_png, prediction.frames)))
    return schemas.Predicted(**vars(prediction) | {"frames": encoded_frames})


@asynccontextmanager
async def _admit_frames(
    service: AgentService, body: schemas.FramesRequest, horizon: int
) -> AsyncIterator[list[Frames]]:
    """Yield the decoded frames. Large requests run one at a time, so a small one waits for one at most."""
    if body.count_pixels() <= _MAX_SMALL_REQUEST_PIXELS and horizon <= _MAX_SMALL_REQUEST_HORIZON:
        yield body.decode_frames()
    else:
        async with service.large_request_lock:
            yield await asyncio.to_thread(body.decode_frames)


@api_router.post("/agents/{agent}/watch")
async def watch(service: ServiceDependency, call: schemas.Watch, request: Request) -> StreamingResponse:
    """Run an episode of one of the recipe's splits on the server, and stream a JSON line for each step."""
    if not service.recipe.env.id:
        raise BadInput("agent: its recipe has no env.id, so it has no environment to run")
    with prefix_errors("split"):
        split = call.split or service.recipe.first_split
        env_factory = get_split_environment(service.recipe, split)
    library = (await service.describe_agent())["world_models"]
    if not set(call.exclude) < set(library):
        raise BadInput(f"exclude: expected a proper subset of {', '.join(library)}")
    semaphore = request.app.state.stream_semaphore
    if semaphore.locked():
        raise ServiceUnavailableError(f"the limit of {MAX_EPISODE_STREAMS} episode streams is reached")

    async def generate_lines() -> AsyncIterator[str]:
        async with semaphore:
            async for line in stream_episode(service, env_factory, call):
                yield line

    return StreamingResponse(generate_lines(), media_type="application/x-ndjson")


@api_router.get("/agents/{agent}/world-models")
async def world_models(service: ServiceDependency) -> dict[str, Any]:
    """Describe the world models in the agent's library."""
    return {"world_models": (await service.describe_agent())["world_models"]}


@api_router.put("/agents/{agent}/world-models/{name}")
async def implant(service: ServiceDependency, name: str, request: Request) -> dict[str, Any]:
    """Add a world model as `name`. The body is a tar or zip archive of a built world model's directory."""
    await implant_archive(service, name, request.stream())
    return await world_models(service)


@api_router.delete("/agents/{agent}/world-models/{name}")
async def remove(service: ServiceDependency, name: str) -> dict[str, Any]:
    """Delete the world model `name` from the run directory, as `wormi remove` does."""
    await asyncio.to_thread(remove_world_model, service, name)
    return await world_models(service)


def _check_modality(service: AgentService, expected_modality: str, error_message: str) -> None:
    if service.recipe.observes != expected_modality:
        raise BadInput(error_message)
