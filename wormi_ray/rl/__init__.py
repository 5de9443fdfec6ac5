"""RLlib integration: environments, offline data, and the planner as an RLModule."""

from wormi_ray.rl.environments import ImaginedEnv, RealEnv
from wormi_ray.rl.modules import planner_spec
from wormi_ray.rl.offline import write_transitions

__all__ = ["ImaginedEnv", "RealEnv", "planner_spec", "write_transitions"]
