"""Timeouts for simulators that may crash or hang, for use in a disposable worker process."""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from wormi_ray.utils.errors import BadInput


class SimulatorError(Exception):
    """An environment raised an exception that a retry may avoid."""


def call_with_timeout(
    timeout_seconds: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function`, and raise SimulatorError for any exception other than BadInput.

    After `timeout_seconds`, SIGALRM terminates this process, which is the only way to interrupt native code.
    """
    signal.alarm(timeout_seconds)
    try:
        return function(*args, **kwargs)
    except BadInput:
        raise  # a retry would fail in the same way
    except Exception as error:
        raise SimulatorError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    finally:
        signal.alarm(0)


class TimeoutWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Runs every call to `env` through `call_with_timeout`."""

    def __init__(self, env: gym.Env[Any, Any], timeout_seconds: int) -> None:
        super().__init__(env)
        self._call = partial(call_with_timeout, timeout_seconds)
        if env.has_wrapper_attr("expert_action"):
            self.expert_action = partial(self._call, env.get_wrapper_attr("expert_action"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._call(self.env.step, action)

    def close(self) -> None:
        self._call(self.env.close)
