"""RLlib adapters: an agent as an RLModule, and a checkpoint as a policy."""

import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from cachetools import LRUCache
from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.connectors.env_to_module import EnvToModulePipeline
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

from wormi_ray.data.action_scale import squash_action
from wormi_ray.data.action_spaces import normalize_action
from wormi_ray.rollout.agent import Policy
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.utils.errors import BadInput

_MAX_CACHED_EPISODES = 1024


class AgentModule(TorchRLModule):
    """An inference-only RLModule that wraps an agent.

    Its recurrent state is the ID of the episode's `Policy`, which holds the recent frames and actions.
    ID 0 means a new episode.
    """

    action_space: Any
    model_config: Any

    def setup(self) -> None:
        self._agent = self.model_config["load"]()
        self._policies: LRUCache[int, Policy] = LRUCache(_MAX_CACHED_EPISODES)
        self._id_counter = itertools.count(1)
        # An Algorithm creates an optimizer, which needs a parameter, even for evaluation.
        self._idle = torch.nn.Parameter(torch.zeros(1))

    def get_initial_state(self) -> Any:
        return {"policy": np.zeros(1, np.int64)}

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        previous_ids = batch[Columns.STATE_IN]["policy"][:, 0].tolist()
        policy_ids = [policy_id or next(self._id_counter) for policy_id in previous_ids]
        observations = batch[Columns.OBS].cpu().numpy()  # [batch, 1, ...]
        actions = []
        for policy_id, frames in zip(policy_ids, observations, strict=True):
            policy = self._policies.setdefault(policy_id, Policy(self._agent))
            actions.append(normalize_action(self.action_space, policy(frames[0].astype(np.uint8))))
        outputs = actions
        if self.model_config["normalize_actions"]:
            outputs = [squash_action(self.action_space, action) for action in actions]
        return {
            Columns.ACTIONS: _stack_actions(outputs),
            # With normalize_actions or clip_actions, RLlib replaces this by a conversion of Columns.ACTIONS.
            Columns.ACTIONS_FOR_ENV: _stack_actions(actions),
            Columns.STATE_OUT: {"policy": torch.tensor(policy_ids)[:, None]},
        }


def _stack_actions(actions: list[Any]) -> Any:
    """Return `actions` as tensors of shape [batch, 1, ...]."""
    return tree.map_structure(lambda *parts: torch.as_tensor(np.stack(parts))[:, None], *actions)


def build_agent_spec(load_agent: Callable[[], Any], normalize_actions: bool) -> RLModuleSpec:
    """Return the spec of an `AgentModule` for `load_agent()`. `normalize_actions` must match RLlib's."""
    model_config = {"load": load_agent, "normalize_actions": normalize_actions, "max_seq_len": 1}
    return RLModuleSpec(AgentModule, model_config=model_config)


class CheckpointPolicy:
    """Runs a checkpoint's RLModule with its connectors, which hold its filters and recurrent state."""

    def __init__(self, checkpoint: Path) -> None:
        module_directory = checkpoint / "learner_group" / "learner" / "rl_module" / DEFAULT_MODULE_ID
        if not module_directory.is_dir():
            raise BadInput(
                f"{checkpoint} is not a single-agent RLlib checkpoint: `algorithm.save_to_path` writes one"
            )
        with wrap_read_errors(module_directory):
            self._module: Any = RLModule.from_checkpoint(module_directory)
        self._env_to_module: Any
        self._module_to_env: Any
        # An algorithm without a local env runner holds the connectors itself.
        runner_directory = checkpoint / "env_runner" if (checkpoint / "env_runner").is_dir() else checkpoint
        if (runner_directory / "module_to_env_connector").is_dir():
            with wrap_read_errors(runner_directory):
                self._env_to_module = EnvToModulePipeline.from_checkpoint(
                    runner_directory / "env_to_module_connector"
                )
                self._module_to_env = ModuleToEnvPipeline.from_checkpoint(
                    runner_directory / "module_to_env_connector"
                )
        else:  # An offline algorithm has no connectors.
            with wrap_read_errors(config_file := checkpoint / "class_and_ctor_args.pkl"):
                (config,), _ = pickle.loads(config_file.read_bytes())["ctor_args_and_kwargs"]
            default_config = AlgorithmConfig().environment(
                observation_space=self._module.observation_space,
                action_space=self._module.action_space,
                normalize_actions=config["normalize_actions"],
                clip_actions=config["clip_actions"],
            )
            self._env_to_module = default_config.build_env_to_module_connector()
            self._module_to_env = default_config.build_module_to_env_connector()
        self.observation_space = self._env_to_module.input_observation_space
        self.action_space = self._module.action_space

    def start_episode(self, observation: Any) -> Any:
        """Start an episode at `observation`, and return the first action."""
        self._episode = SingleAgentEpisode(observations=[observation])
        return self._compute_action()

    def continue_episode(self, observation: Any, reward: float) -> Any:
        """Record the `observation` and `reward` that followed the last action, and return the next one."""
        self._episode.add_env_step(observation, self._action, reward, extra_model_outputs=self._outputs)
        return self._compute_action()

    def _compute_action(self) -> Any:
        arguments = {
            "episodes": [self._episode],
            "rl_module": self._module,
            "explore": False,
            "shared_data": {},
        }
        outputs = self._module_to_env(
            batch=self._module.forward_inference(self._env_to_module(batch={}, **arguments)), **arguments
        )
        actions = outputs.pop(Columns.ACTIONS)
        actions_for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, actions)
        self._action = unbatch(actions)[0]
        self._outputs = {name: values[0] for name, values in outputs.items()}
        return unbatch(actions_for_env)[0]
