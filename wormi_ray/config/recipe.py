"""A recipe: every setting of a run."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from wormi_ray.config.base import NOT_HASHED, BaseConfig, check_name
from wormi_ray.config.resources import ResourceConfig
from wormi_ray.config.retrieval import RetrievalConfig
from wormi_ray.config.success import SuccessRule
from wormi_ray.storage.paths import resolve_location, resolve_path_arguments
from wormi_ray.utils.errors import BadInput

Name = Annotated[str, AfterValidator(check_name)]
EnvArgs = Annotated[
    dict[str, JsonValue], BeforeValidator(lambda args: args or {}), AfterValidator(resolve_path_arguments)
]
Probability = Annotated[float, Field(ge=0, lt=1)]
DirectoryLocation = Annotated[str, AfterValidator(resolve_location)]


class EnvConfig(BaseConfig):
    """A Gymnasium id, and the arguments that all domains and splits share."""

    id: str = ""
    """The Gymnasium environment id."""
    args: EnvArgs = {}
    """The environment arguments that all domains and splits share."""


class DemonstrationsConfig(BaseConfig):
    """How the training episodes are collected."""

    env_args: EnvArgs = {}
    """Environment arguments that are added for collection only."""
    episodes: PositiveInt | None = None
    """The number of episodes per domain. `null` collects one for each of its tasks."""
    noise: Probability = 0.04
    """The probability, at each step, that a short burst of noise actions replaces the expert's. Half of them
    repeat an earlier command. An episode that fails with noise is collected again without it."""


class FrameDemonstrationsConfig(DemonstrationsConfig):
    """`DemonstrationsConfig` with the defaults for frame observations."""

    episodes: PositiveInt | None = 15
    """The number of episodes per domain."""
    noise: Probability = 0.05
    """The probability, at each step, that a short burst of noise actions replaces the expert's."""


class EvaluationConfig(BaseConfig):
    """The splits that the agent is evaluated on, and how."""

    splits: dict[Name, EnvArgs] = {}
    """The name and environment arguments of each evaluation split."""
    episodes: PositiveInt | None = None
    """The number of episodes per split. `null` evaluates each of its tasks once."""
    seed: NonNegativeInt = 0
    """The seed of the first episode."""
    batch_size: PositiveInt = 16
    """The number of episodes that a worker runs concurrently."""
    overlapping: Annotated[list[Name], NOT_HASHED] = []
    """The splits that may share tasks with the training data. Any other split that does is rejected, unless
    it is named `seen`, `known`, `train` or `training`."""
    success: SuccessRule | None = None
    """A rule that decides which episodes succeed, such as `{terminated: true, return_above: 0}`. Every stated
    condition must hold. `null` uses the environment's success signal, if it has one."""


class Recipe(BaseConfig):
    """The settings that both methods share."""

    observes: ClassVar[str]
    description: str = ""
    """A summary of the recipe. `wormi recipes` lists those of the shipped recipes."""
    method: Literal["implanting", "search"] = "implanting"
    """`implanting` for text observations, or `search` for frames."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed of demonstrations and training."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device that models run on. `auto` uses GPUs if the cluster has any."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The floating-point precision. `auto` is bf16 where the hardware supports it natively. With `method:
    search` it applies only to training the VAE: memories and their models otherwise use fp32."""
    placement: Literal["fused", "actors"] = "fused"
    """`fused` evaluates the whole agent in one process, and `actors` gives each world model a Ray actor. See
    docs/ray.md#placement."""
    resources: ResourceConfig = ResourceConfig()
    """The CPUs and GPUs requested from Ray. An amount is a fraction up to 1, or a whole number."""
    env: EnvConfig = EnvConfig()
    """The Gymnasium environment. It may be omitted if all domains are `imported`."""
    demonstrations: DemonstrationsConfig = DemonstrationsConfig()
    """The collection of training episodes from the environment's expert."""
    domains: dict[Name, EnvArgs] = {}
    """The name and environment arguments of each domain. Each domain gets one world model."""
    imported: dict[Name, DirectoryLocation] = {}
    """Additional domains: the name and episode directory of each. The run stores a copy of the episodes. See
    docs/importing.md."""
    retrieval: RetrievalConfig
    """The selection of world models from the library at each step."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """The splits that the agent is evaluated on, and the protocol."""

    @property
    def all_domains(self) -> list[str]:
        """The names of the collected domains, then those of the imported ones."""
        return [*self.domains, *self.imported]

    @property
    def world_model_names(self) -> list[str]:
        """The names of the first `retrieval.n` domains, which get a world model."""
        return self.all_domains[: self.retrieval.n]

    @model_validator(mode="after")
    def _check_domain_count(self) -> Self:
        if not self.all_domains or len(set(self.all_domains)) < len(self.all_domains):
            raise ValueError("domains and imported must name at least one world model, and none twice")
        if (self.retrieval.n or 0) > len(self.all_domains):
            raise ValueError(
                f"retrieval.n is {self.retrieval.n}, but there are {len(self.all_domains)} domains"
            )
        return self

    def check_k(self, world_model_count: int) -> None:
        """Reject a `retrieval.k` above `world_model_count`."""
        if self.retrieval.k > world_model_count:
            raise BadInput(
                f"retrieval.k is {self.retrieval.k}, but there are only N = {world_model_count} world models"
            )

    @property
    def held_out_episode_count(self) -> int:
        """The number of episodes per domain that no world model is built from."""
        return 0

    def get_domain_args(self, domain: str) -> dict[str, Any]:
        """Return the environment arguments with which `domain` is collected."""
        return self.env.args | self.demonstrations.env_args | self.domains[domain]

    @property
    def first_split(self) -> str | None:
        """The name of the first evaluation split, if there is one."""
        return next(iter(self.evaluation.splits), None)

    def get_split_args(self, split: str | None) -> dict[str, Any]:
        """Return the environment arguments of `split`, or only `env.args` if it is None."""
        splits = self.evaluation.splits
        if split is not None and split not in splits:
            raise BadInput(f"the recipe has no split named {split}: it has {', '.join(splits) or 'none'}")
        return self.env.args | ({} if split is None else splits[split])
