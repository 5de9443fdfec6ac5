"""The interface of an agent, and the policy that runs one episode with it."""

import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gymnasium import Space

from wormi_ray.data.action_spaces import normalize_action
from wormi_ray.data.normalization import normalize_commands, normalize_mapping, normalize_observation
from wormi_ray.utils.errors import BadInput

DEFAULT_CACHED_EPISODE_COUNT = 64
"""The default number of concurrent episodes for which an agent keeps caches."""


@dataclass(frozen=True)
class DecisionRequest:
    """The input of one decision: the full history of a text episode, or the most recent frames."""

    observations: Sequence[Any]
    actions: Sequence[Any] = ()
    """The actions between the observations. They are optional with frames."""
    admissible_commands: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    """The names of world models that must not be retrieved."""
    episode: Hashable = None
    """The cache key of the episode. It never changes the decision."""
    plan: Sequence[Any] = ()
    """The remaining actions of the previous decision's plan."""

    def __post_init__(self) -> None:
        omits_actions = not len(self.actions) and not all(
            isinstance(observation, str) for observation in self.observations
        )
        if len(self.actions) != len(self.observations) - 1 and not omits_actions:
            counts = f"{len(self.actions)} and {len(self.observations)}"
            raise BadInput(f"actions: there must be one action fewer than observations, not {counts}")
        self.check_string_lists("exclude")

    def get_planned_decision(self) -> Decision | None:
        """Return the next decision of `plan`, which needs no model call, or None if `plan` is empty."""
        return Decision(self.plan[0], plan=self.plan[1:]) if self.plan else None

    def check_string_lists(self, *field_names: str) -> None:
        """Raise BadInput unless each field in `field_names` is a list of strings or None."""
        for name in field_names:
            texts = getattr(self, name)
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts or ()):
                raise BadInput(f"{name} must be a list of strings")


@dataclass(frozen=True)
class RetrievedWorldModel:
    """A world model that a decision used, with its retrieval distance and attention weight."""

    name: str
    distance: float
    attention: float


@dataclass(frozen=True)
class Decision:
    """An agent's response to a `DecisionRequest`."""

    action: Any
    world_models: Sequence[RetrievedWorldModel] = ()
    plan: Sequence[Any] = ()
    """The actions to execute open-loop after `action`."""


class Agent(Protocol):
    """Maps requests to decisions. A decision depends on its request alone."""

    @property
    def window(self) -> int | None:
        """The number of recent observations that the agent reads, or None for all of them."""
        ...

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        """Return one decision for each of `requests`."""
        ...


class Policy:
    """Holds the history of one episode, and maps each observation to an action of `agent`.

    It reads only the admissible commands from `info`. Actions have the types and shape of `action_space`, or
    without one, those of the agent's stored episodes.
    """

    def __init__(
        self, agent: Agent, exclude: Sequence[str] = (), action_space: Space[Any] | None = None
    ) -> None:
        self._agent = agent
        self._exclude = exclude
        self._episode_id = uuid.uuid4().hex
        self._action_space = action_space
        self.observations: list[Any] = []
        self.decisions: list[Decision] = []

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        request = self.build_request(observation, info)
        return self.commit_decision(request, self._agent.decide([request])[0])

    def build_request(self, observation: Any, info: Mapping[str, Any] | None) -> DecisionRequest:
        """Return the request for the new `observation` and `info`, without changing the history."""
        observation = normalize_observation(observation, is_text=not self._agent.window)
        commands = normalize_mapping(info).get("admissible_commands")
        if commands is not None:
            commands = normalize_commands(commands)
        observations = [*self.observations, observation][-(self._agent.window or 0) :]
        recent_decisions = self.decisions[len(self.decisions) - len(observations) + 1 :]
        plan = self.decisions[-1].plan if self.decisions else ()
        actions = [decision.action for decision in recent_decisions]
        return DecisionRequest(observations, actions, commands, self._exclude, self._episode_id, plan)

    def commit_decision(self, request: DecisionRequest, decision: Decision) -> Any:
        """Add `request` and its `decision` to the history, and return the action to execute."""
        self.observations = list(request.observations)
        self.decisions.append(decision)
        if self._action_space is None:
            return decision.action
        return normalize_action(self._action_space, decision.action, "the agent's action")
