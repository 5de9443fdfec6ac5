"""User-defined environments that fail at some seeds, in each way that a simulator can."""

import ctypes
import os
import signal

import gymnasium as gym

import errands
import trails


class Flaky(gym.Wrapper):
    """Injects `faults`, which maps a seed to raise, crash or hang."""

    def __init__(self, env, faults):
        super().__init__(env)
        self.faults = dict(faults)

    def reset(self, *, seed=None, options=None):
        self.fault = self.faults.get(seed)
        return self.env.reset(seed=seed)

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("the <b>door</b> fell off")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":  # in native code that holds the GIL, so no signal handler runs
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        return self.env.step(action)


for name, env_class, step_limit in (("Errands", errands.Errands, 4), ("Trails", trails.Trails, 80)):
    gym.register(
        f"Flaky{name}-v0",
        lambda faults=(), env_class=env_class, **args: Flaky(env_class(**args), faults),
        max_episode_steps=step_limit,
    )
