"""The recipe of an implanting run, and its sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wormi_envs import Transcript
from wormi_ray.config.base import BaseConfig, ModelName
from wormi_ray.config.recipe import EnvArgs, Recipe
from wormi_ray.config.retrieval import RetrievalConfig
from wormi_ray.rollout.environment import EnvironmentFactory

Fusion = Literal["attention", "add", "concat"]


class LossWeights(BaseConfig):
    """The per-token loss weight of each objective. A weight of 0 disables the objective."""

    behaviour: NonNegativeFloat = 1.0
    """The loss weight of behavior cloning: predicting the expert's next command."""
    dynamics: NonNegativeFloat = 0.3
    """The loss weight of predicting the next observation."""
    affordance: NonNegativeFloat = 0.3
    """The loss weight of predicting the feasible commands."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not (self.behaviour or self.dynamics or self.affordance):
            raise ValueError(
                "behaviour, dynamics and affordance are all 0: at least one objective needs a weight above 0"
            )
        return self


class TrainingConfig(BaseConfig):
    """The optimization schedule of a world model."""

    steps: NonNegativeInt = 60
    """The number of optimizer steps, which `max_epochs` may reduce."""
    batch_size: PositiveInt = 2
    """The number of episodes per optimizer step."""
    learning_rate: PositiveFloat = 1e-4
    """The learning rate of an adapter's A matrices, or of a fully fine-tuned model."""
    up_rate: PositiveFloat = 8
    """The LoRA+ ratio (Hayou et al., 2024): the learning rate of B, which starts at zero, over that of A."""
    decay: Literal["linear", "cosine"] = "linear"
    """The schedule on which the learning rate decays to 0, after a short warm-up."""
    max_epochs: PositiveInt | None = 8
    """The maximum number of passes over the episodes. `null` sets no limit."""
    renaming: Annotated[float, Field(ge=0, le=1)] = 0
    """The probability that an entity's name is replaced by another's, each time that an episode is sampled.
    This teaches the model to copy names, but weakens its prior over object locations. Above 0, ALFWorld also
    gets synthetic tasks: see docs/alfworld.md#the-transcript."""

    def get_step_count(self, episode_count: int) -> int:
        """Return the optimizer steps on `episode_count` episodes: `steps`, limited by `max_epochs`."""
        if self.max_epochs is None:
            return self.steps
        return min(self.steps, -(-self.max_epochs * episode_count // self.batch_size))


class PrimerTrainingConfig(TrainingConfig):
    """The schedule of the primer, the initialization that all world models share."""

    steps: NonNegativeInt = 400
    learning_rate: PositiveFloat = 1e-3


class ImplantTrainingConfig(TrainingConfig):
    """The schedule of a world model that `wormi implant` adds."""

    steps: NonNegativeInt = 40
    learning_rate: PositiveFloat = 3e-4
    max_epochs: PositiveInt | None = None


class WorldModelConfig(BaseConfig):
    """The architecture and training of the language world models."""

    base: ModelName = "HuggingFaceTB/SmolLM2-135M"
    """The base model: any causal LM on the Hugging Face Hub, or a local directory."""
    kind: Literal["adapter", "whole"] = "adapter"
    """`adapter` trains a LoRA adapter per world model, and `whole` fine-tunes a full copy of `base`."""
    rank: PositiveInt = 16
    """The rank of the LoRA adapters."""
    adapted_layers: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The fraction of the layers, counted from the last, that have adapters."""
    objectives: LossWeights = LossWeights()
    """The per-token loss weight of each objective. A weight of 0 disables the objective."""
    shortlist: Annotated[int, Field(ge=4)] | None = 4096
    """The number of tokens in the sampled softmax of the training loss: those of the demonstrations, those
    that the model has ranked highly, and a weighted sample of the rest. `null` uses the full vocabulary, as
    validation always does."""
    primer: PrimerTrainingConfig = PrimerTrainingConfig()
    """Joint training on all domains, which initializes every world model. `steps: 0` disables it."""
    training: TrainingConfig = TrainingConfig()
    """The training of each domain's world model. Without a primer, raise `steps` and `learning_rate`."""
    implanting: ImplantTrainingConfig = ImplantTrainingConfig()
    """The training of a world model that `wormi implant` adds, whose domain is not in the primer's data."""
    held_out: NonNegativeInt = 24
    """The maximum number of validation episodes per domain, also limited to 1/16 of its episodes. The world
    model is scored on them, and the composer trains on them."""


class ComposerConfig(BaseConfig):
    """The reasoner, compound attention (equations 5 to 8) and its meta-learning (algorithm 1)."""

    reasoner: ModelName = "HuggingFaceTB/SmolLM2-135M"
    """The frozen reasoning model: any causal LM, or a SmolVLM. See docs/experiments.md#pictures."""
    layers: Annotated[list[tuple[int, int]], Field(min_length=1)] = [(-1, -1)]
    """The layers that compound attention connects, as pairs of zero-based indices: [world model, reasoner].
    -1 is the last layer."""
    heads: PositiveInt = 8
    """The number of heads of the reasoning-level attention."""
    fusion: Fusion = "attention"
    """How the retrieved world models' states are combined: by `attention` (equation 7), or by the paper's
    ablations `add` and `concat`, which ignore the retrieval distances."""
    gain: NonNegativeFloat = 8.0
    """The initial scale of the compound attention's output, relative to the reasoner's hidden state. For
    lower layers, reduce it and train longer."""
    learning: Literal["reptile", "joint"] = "reptile"
    """`reptile` is algorithm 1. `joint` takes the same number of steps with one optimizer, each on a new
    subset."""
    subset_sizes: Annotated[list[PositiveInt], Field(min_length=1)] = [1, 2, 3, 4]
    """The sizes from which the size of each training subset of the library is sampled."""
    subsets: PositiveInt = 2
    """The number of subsets sampled per meta step."""
    meta_steps: NonNegativeInt = 8
    """The number of iterations of Reptile's outer loop."""
    inner_steps: PositiveInt = 10
    """The number of optimizer steps per subset, in Reptile's inner loop."""
    batch_size: PositiveInt = 4
    """The number of episodes per inner step."""
    alpha: PositiveFloat = 3e-5
    """The learning rate of the inner loop."""
    beta: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The step size of the outer loop."""


class DecodingConfig(BaseConfig):
    """How a command is decoded from the logits."""

    constrained: bool = True
    """Whether to restrict decoding to the admissible commands, when the request has them."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy decoding. Sampling is seeded by the episode's text, so decisions
    are reproducible."""
    repetition_penalty: NonNegativeFloat = 0.0
    """Subtracted from an admissible command's logit for each earlier use of the command in the episode, which
    breaks the loops of greedy decoding. It also applies to baselines."""
    max_tokens: PositiveInt = 24
    """The maximum length of a command in unconstrained decoding, in tokens."""


class BaselineConfig(BaseConfig):
    """One of WorMI's baselines, which replaces the composed agent."""

    kind: Literal["zsp", "llm_ft", "llm_planner", "saycanpay"]
    """The baseline: ZSP, LLM+FT, LLM-Planner or SayCanPay."""
    examples: PositiveInt = 3
    """The number of demonstrations in the prompt of LLM-Planner, and of SayCanPay's Say."""
    candidates: PositiveInt = 6
    """The number of commands that Say proposes."""
    discount: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The discount factor of Pay's payoff, per remaining step."""

    @property
    def is_tuned(self) -> bool:
        return self.kind in ("llm_ft", "saycanpay")


class TextRetrievalConfig(RetrievalConfig):
    """Prototype-based retrieval of language world models (equations 1 to 3)."""

    embedder: ModelName = "sentence-transformers/all-MiniLM-L6-v2"
    """The text encoder that embeds states for retrieval, with mean pooling."""
    instruction_share: Annotated[float, Field(gt=0, lt=1)] = 0.67
    """The fraction of a state's mass on the words of its instruction. Its objects have the rest."""
    by: Literal["prototypes", "random"] = "prototypes"
    """The retrieval strategy. `prototypes` selects the K nearest world models. `random` samples K for each
    episode, and does not weight them by distance."""
    sharpness: NonNegativeFloat = 40
    """The inverse-distance exponent. A world model's attention weight is multiplied by `(nearest distance /
    its distance) ** sharpness`, or by 0.001 if that is larger. The paper's is 0."""


class FewShotConfig(BaseConfig):
    """Demonstrations of a new domain, which the composer or a baseline adapts to. No world model is added."""

    env_args: EnvArgs = {}
    """The environment arguments of the new domain, added to `env.args`."""
    episodes: PositiveInt = 10
    """The number of demonstrations."""
    first_seed: NonNegativeInt = 0
    """The seed of the first demonstration."""
    steps: PositiveInt = 60
    """The composer's number of optimizer steps. A baseline uses `world_models.implanting`."""
    alpha: PositiveFloat = 1e-5
    """The composer's learning rate. To choose one, see docs/recipes.md#settings."""


class ImplantingRecipe(Recipe):
    """The recipe of a run with `method: implanting`."""

    observes = "text"
    retrieval: TextRetrievalConfig = TextRetrievalConfig()
    world_models: WorldModelConfig = WorldModelConfig()
    """The architecture and training of the language world models."""
    composer: ComposerConfig = ComposerConfig()
    """The reasoner, compound attention (equations 5 to 8) and its meta-learning (algorithm 1)."""
    decoding: DecodingConfig = DecodingConfig()
    """The decoding of a command from the logits."""
    few_shot: FewShotConfig | None = None
    """Noise-free demonstrations of a new domain, which a copy of the composer, or the baseline, adapts to.
    `null` disables the adaptation."""
    baseline: BaselineConfig | None = None
    """A baseline that is evaluated instead of the composed agent. See docs/experiments.md#baselines."""

    @property
    def transcript(self) -> type[Transcript]:
        return EnvironmentFactory(self.env.id).transcript

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        if self.baseline and self.placement == "actors":
            raise ValueError("placement is actors, but a baseline has no world models: set placement=fused")
        if self.baseline and self.baseline.kind == "saycanpay" and not self.decoding.constrained:
            raise ValueError(
                "decoding.constrained is false, expected true: SayCanPay's Can is the admissible commands"
            )
        return self
