"""The configuration of a search recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wormi_ray.config.base import BaseConfig, ModelName
from wormi_ray.config.recipe import FrameDemonstrationsConfig, Name, Recipe
from wormi_ray.config.retrieval import RetrievalConfig, Weighting

MAX_HORIZON = 1000


class EncoderConfig(BaseConfig):
    """The encoder that maps frames to latents."""

    kind: Literal["pca", "vae", "pretrained"] = "pca"
    """Principal components, the paper's β-VAE, or a pretrained vision model. See docs/search.md#encoders."""
    width: PositiveInt = 128
    """The latent dimension. A pretrained model ignores it."""
    frames: PositiveInt | None = 8192
    """The maximum number of training frames, divided evenly among the domains and held in RAM. `null` uses
    all frames."""
    epochs: PositiveInt = 250
    """The VAE's number of training epochs."""
    batch_size: PositiveInt = 128
    """The VAE's batch size, in frames."""
    learning_rate: PositiveFloat = 5e-5
    """The VAE's learning rate."""
    beta: NonNegativeFloat = 5e-8
    """The weight of the VAE's summed KL term, relative to the mean squared error per pixel. The weight
    increases linearly from 0 over the middle 80% of training."""
    model: ModelName = "facebook/dinov2-small"
    """The vision model of `kind: pretrained`: a name on the Hugging Face Hub, or a local directory."""

    @property
    def has_std(self) -> bool:
        return self.kind == "vae"

    @property
    def has_decoder(self) -> bool:
        return self.kind != "pretrained"


class SearchConfig(BaseConfig):
    """The predictor: the belief filter, or the paper's Rollout, Replay-L2 (`l2`) or Replay-KL (`kl`)."""

    kind: Literal["filter", "rollout", "l2", "kl"] = "filter"
    """The belief filter, or the paper's Rollout, Replay-L2 (`l2`) or Replay-KL (`kl`). See
    docs/search.md#searches."""
    k: PositiveInt = 10
    """The number of nearest neighbors that Rollout and Replay-L2 average."""
    conditioned: bool = True
    """Whether predictions are conditioned on the given actions."""
    exact: bool = False
    """Whether to search memories of every size exhaustively, also in planning. See
    docs/search.md#the-memory-alone."""


class StuckRecoveryConfig(BaseConfig):
    """When the agent counts as stuck, and how it recovers."""

    actions: Annotated[list[Any], Field(min_length=1)]
    """The recovery actions. A checksum of the latest latent selects one."""
    steps: PositiveInt = 8
    """The number of steps for which the recovery action is repeated."""
    patience: PositiveInt = 20
    """The length, in steps, of the window over which motion is measured."""
    still: PositiveFloat = 0.8
    """The motion threshold. The agent is stuck if `patience` steps move its latent by at most this many mean
    step distances."""


class CemConfig(BaseConfig):
    """The cross-entropy method that PlaNet plans with."""

    candidates: PositiveInt = 1000
    """The number of action sequences sampled per iteration."""
    elites: PositiveInt = 100
    """The number of highest-return sequences that the sampling distribution is refitted to."""
    iterations: PositiveInt = 10
    """The number of iterations per plan."""


class PlannerConfig(BaseConfig):
    """The planner that chooses actions from a memory."""

    kind: Literal["look_ahead", "vote", "open_loop", "planet"] = "vote"
    """The planning algorithm. See docs/search.md#planners."""
    search: Literal["rollout", "l2", "kl"] = "l2"
    """The planner's nearest-neighbor search: Rollout, Replay-L2 (`l2`) or Replay-KL (`kl`)."""
    k: Annotated[int, Field(ge=1, le=2048)] = 64
    """The number of nearest neighbors that the planner retrieves."""
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = 20
    """The length of an open-loop or PlaNet plan, in steps. The look-ahead discounts by 1 - 1 / horizon."""
    executed: PositiveInt | None = None
    """The replan interval: the number of a plan's actions to execute. `null` executes all."""
    greed: NonNegativeFloat = 1.0
    """The inverse temperature with which the look-ahead favors actions of higher return. 0 gives the plain
    vote."""
    reflex: StuckRecoveryConfig | None = None
    """Stuck recovery, which overrides the planner when the frames stop changing. `null` disables it."""
    cem: CemConfig = CemConfig()
    """The cross-entropy method that PlaNet plans with."""


class PlaNetConfig(BaseConfig):
    """The size and training of the PlaNet baseline."""

    steps: NonNegativeInt = 1000
    """The number of gradient steps. 0 disables PlaNet."""
    batch_size: PositiveInt = 32
    """The number of sequences per gradient step."""
    length: Annotated[int, Field(ge=2)] = 32
    """The number of steps in a training sequence."""
    hidden: PositiveInt = 256
    """The size of the deterministic recurrent state."""
    state: PositiveInt = 32
    """The size of the stochastic state."""
    learning_rate: PositiveFloat = 1e-3
    """The initial learning rate, which decays on a cosine schedule."""
    beta: NonNegativeFloat = 0.1
    """The weight of the KL term in the loss."""


class FrameRetrievalConfig(RetrievalConfig):
    """Retrieval by frames. A query covers a small part of a memory, so transport is relaxed by default."""

    k: PositiveInt = 1
    prototypes: PositiveInt = 256
    weighting: Weighting = "free"
    """The weights of a memory's prototypes: each cluster's `mass`, or `uniform`, or `free`, which minimizes
    the distance to the query (relaxed transport). `free` is the default because a few frames cover only a
    small part of a memory, such as one location on a track."""


class PredictionConfig(BaseConfig):
    """The evaluation of predictions on held-out episodes."""

    episodes: NonNegativeInt = 3
    """The number of episodes per domain that are held out from its memory, the encoder and PlaNet."""
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = 20
    """The number of steps predicted from each start."""
    starts: PositiveInt = 100
    """The number of random start positions in each domain's held-out episodes."""


class ComparisonConfig(BaseConfig):
    """Other planners, evaluated on the same splits."""

    planners: dict[Name, PlannerConfig] = {}
    """The name and settings of each additional planner. Each takes the keys of `planner`."""
    episodes: PositiveInt = 4
    """The number of episodes per split for each additional planner."""


class SearchRecipe(Recipe):
    """A recipe with `method: search`."""

    observes = "frames"
    demonstrations: FrameDemonstrationsConfig = FrameDemonstrationsConfig()
    retrieval: FrameRetrievalConfig = FrameRetrievalConfig()
    encoder: EncoderConfig = EncoderConfig()
    """The encoder that maps frames to latents."""
    search: SearchConfig = SearchConfig()
    """The nearest-neighbor search that predicts future latents."""
    planner: PlannerConfig = PlannerConfig()
    """The planner that chooses actions from a memory."""
    planet: PlaNetConfig = PlaNetConfig()
    """The size and training of the PlaNet baseline."""
    prediction: PredictionConfig = PredictionConfig()
    """The evaluation of predictions on held-out episodes."""
    comparison: ComparisonConfig = ComparisonConfig()
    """Additional planners, evaluated on the same splits."""

    @property
    def held_out_episode_count(self) -> int:
        return self.prediction.episodes

    @property
    def planners(self) -> dict[str, PlannerConfig]:
        """The recipe's planner and the compared ones, by their dotted recipe keys."""
        compared = {
            f"comparison.planners.{name}": planner for name, planner in self.comparison.planners.items()
        }
        return {"planner": self.planner} | compared

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        planners = self.planners
        search_methods = {"search.kind": self.search.kind} | {
            f"{key}.search": planner.search for key, planner in planners.items()
        }
        for key, kind in search_methods.items():
            if kind == "kl" and not self.encoder.has_std:
                raise ValueError(
                    f"{key} is kl, which needs a σ, but the {self.encoder.kind} encoder has none"
                )
        for key, planner in planners.items():
            if planner.kind == "planet" and not self.planet.steps:
                raise ValueError(f"{key}.kind is planet, but planet.steps is 0")
        if self.prediction.episodes and not self.encoder.has_decoder:
            raise ValueError(
                f"the {self.encoder.kind} encoder has no decoder to predict with: set prediction.episodes=0"
            )
        return self
