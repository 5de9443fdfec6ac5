"""ZSP, LLM-Planner and LLM+FT: one language model decodes each command. They differ in model and prompt."""

from collections.abc import Callable, Sequence

from wormi_envs import Transcript
from wormi_ray.implanting.baselines.cached_runner import CachedModelRunner
from wormi_ray.implanting.config import DecodingConfig
from wormi_ray.implanting.decoding import get_command
from wormi_ray.implanting.text_agent import RequestState, TextAgent
from wormi_ray.lm.scheduler import RequestCoroutine
from wormi_ray.rollout.agent import Decision, Policy

PromptFunction = Callable[[str], Sequence[str]]
"""Maps an episode's instruction to the segments that precede its transcript."""


class SingleModelAgent(TextAgent):
    """An agent without world models. Its transcript and decoding are those of the composed agent."""

    def __init__(
        self,
        model: CachedModelRunner,
        build_prompt: PromptFunction | None,
        transcript: type[Transcript],
        decoding: DecodingConfig,
    ) -> None:
        super().__init__(model.runner, model.tokenizer, model.cache, transcript, decoding)
        self._model = model
        self._build_prompt = build_prompt

    def policy(self) -> Policy:
        """Return a policy for one episode."""
        return Policy(self)

    def _get_prompt(self, instruction: str) -> Sequence[str]:
        return self._build_prompt(instruction) if self._build_prompt else ()

    def _decode(self, state: RequestState) -> RequestCoroutine[Decision]:
        sequence = None
        while not state.decoding.is_done:
            tokens = state.tokens + state.decoding.tokens
            self._check_context_length(len(tokens))
            sequence, hidden = yield from self._model.run_prefill(
                state.cache_key, tokens, self.limits, sequence
            )
            yield from self._decode_next_token(state.decoding, hidden)
        return Decision(get_command(state.decoding, state.formatter))
