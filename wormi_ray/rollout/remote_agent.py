"""An agent that sends its requests to a `wormi serve` server."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote

import gymnasium as gym
import numpy as np
import urllib3

from wormi_ray.data.action_spaces import normalize_action
from wormi_ray.data.actions import convert_to_json
from wormi_ray.data.image_codec import encode_png
from wormi_ray.rollout.agent import (
    DEFAULT_CACHED_EPISODE_COUNT,
    Decision,
    DecisionRequest,
    RetrievedWorldModel,
)
from wormi_ray.utils.errors import BadInput

# Every call is idempotent, since a decision depends on its request alone.
_RETRY_POLICY = urllib3.Retry(
    30, status_forcelist=[503], allowed_methods=None, backoff_factor=0.1, backoff_max=5, raise_on_status=False
)
_TIMEOUT = urllib3.Timeout(connect=10, read=600)


@dataclass(frozen=True)
class AgentClient:
    """An HTTP client for the agent named `agent` on the server at `url`."""

    url: str
    agent: str
    token: str | None = field(default_factory=lambda: os.environ.get("WORMI_TOKEN"), repr=False)

    def describe_agent(self) -> dict[str, Any]:
        """Return the server's description of the agent. The request is not retried."""
        return self.send_request("GET", "", retries=False)

    def send_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        session_id: str = "",
        retries: urllib3.Retry | bool = _RETRY_POLICY,
    ) -> Any:
        """Send the JSON `body` to `path` below the agent's URL, and return the JSON response.

        Raises OSError for a connection failure or a 5xx status, and BadInput for any other failure.
        """
        url = f"{self.url.rstrip('/')}/v1/agents/{quote(self.agent)}{path}"
        headers = {"x-session-id": session_id} if session_id else {}
        headers |= {"authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            response = _get_pool_manager().request(method, url, json=body, headers=headers, retries=retries)
        except urllib3.exceptions.HTTPError as error:
            raise OSError(f"{self.url} doesn't answer: {error}") from error
        if response.status != 200:
            message = f"{url} answered {response.status}: {response.data[:500].decode(errors='replace')}"
            raise BadInput(message) if response.status < 500 else OSError(message)
        try:
            return response.json()
        except ValueError as error:
            raise BadInput(f"{url} answered with no JSON: it isn't a `wormi serve`") from error


class RemoteAgent:
    """Implements `Agent` with one concurrent HTTP call per request."""

    def __init__(self, client: AgentClient, action_space: gym.Space[Any], window: int | None) -> None:
        self._client = client
        self._action_space = action_space
        self.window = window
        self._executor = ThreadPoolExecutor(DEFAULT_CACHED_EPISODE_COUNT)

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        """Return one decision for each of `requests`."""
        return list(self._executor.map(self._fetch_decision, requests))

    def _fetch_decision(self, request: DecisionRequest) -> Decision:
        if planned_decision := request.get_planned_decision():
            return planned_decision
        response = self._client.send_request(
            "POST", "/act", build_request_body(request), str(request.episode)
        )
        world_models = [RetrievedWorldModel(**fields) for fields in response["world_models"]]
        if not self.window:
            return Decision(response["action"], world_models)
        actions = [normalize_action(self._action_space, action) for action in response["plan"]]
        return Decision(actions[0], world_models, actions[1:])


def build_request_body(request: DecisionRequest) -> dict[str, Any]:
    """Return the JSON body of `POST /act` for `request`."""
    body = {"actions": convert_to_json(request.actions), "exclude": request.exclude}
    observations = request.observations
    if isinstance(observations[0], str):
        return body | {"observations": observations, "admissible_commands": request.admissible_commands}
    return body | {"frames": [_encode_frame(frame.tobytes(), frame.shape) for frame in observations]}


@lru_cache(512)  # a frame is sent in every request whose window contains it
def _encode_frame(pixels: bytes, shape: tuple[int, ...]) -> str:
    return encode_png(np.frombuffer(pixels, np.uint8).reshape(shape))


@cache
def _get_pool_manager() -> urllib3.PoolManager:
    return urllib3.PoolManager(maxsize=DEFAULT_CACHED_EPISODE_COUNT, timeout=_TIMEOUT)
