"""Baseline implementations of the composed agent's decision. They receive the retrieval results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache, LogitsProcessorList

from wormi_ray.implanting.composer.model import Composer
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence, count_shared_prefix, select_last_states
from wormi_ray.torch_utils.device import DeviceConfig

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    """The tokens of one decision, its admissible commands, and the retrieval results."""

    tokens: list[int]
    options: Mapping[Tokens, str]
    penalties: Mapping[Tokens, float]
    world_models: list[str]
    priors: list[tuple[float, ...]]
    """The world models' priors at each token. The last also applies to the generated tokens."""

    def get_allowed_tokens(self, generated: Sequence[int]) -> dict[int, float]:
        """Map each token that may follow `generated` to the lowest penalty of the options it leads to."""
        depth = len(generated)
        matching_options = [
            option for option in self.options if option[:depth] == tuple(generated) and option[depth:]
        ]
        by_descending_penalty = sorted(matching_options, key=self.penalties.__getitem__, reverse=True)
        return {option[depth]: self.penalties[option] for option in by_descending_penalty}


def _apply_penalties(logits: Tensor, allowed: Mapping[int, float]) -> Tensor:
    scores = torch.full_like(logits, -torch.inf)
    tokens = list(allowed)
    scores[..., tokens] = logits[..., tokens] - logits.new_tensor(list(allowed.values()))
    return scores


def load_model(source: str | Path, device_config: DeviceConfig) -> Any:
    return (
        AutoModelForCausalLM.from_pretrained(source, dtype=device_config.dtype)
        .to(device_config.device)
        .eval()
    )


class _AttentionState:
    """Compound attention on the last layer, over one episode so far."""

    def __init__(self, composer: Composer) -> None:
        (self._attention,) = composer.pairs
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def compute_last_state(
        self, reasoner_states: Tensor, world_states: Tensor, priors: Sequence[tuple[float, ...]]
    ) -> Tensor:
        """Map [token_count, hidden_size] and [K, token_count, world_hidden_size] states to [hidden_size]."""
        start = sum(map(len, self._keys))
        prior = torch.tensor(
            [priors[min(start + offset, len(priors) - 1)] for offset in range(len(reasoner_states))],
            device=reasoner_states.device,
        )
        keys, values, _ = self._attention.integrate_world_models(
            reasoner_states.float(), world_states.transpose(0, 1).float(), prior
        )
        self._keys.append(keys)
        self._values.append(values)
        keys = torch.cat(self._keys)[None]
        values = torch.cat(self._values)[None]
        length = torch.tensor([keys.shape[1]], device=reasoner_states.device)
        return self._attention.align_with_reasoner(
            reasoner_states[None, -1:].float(), keys, values, length - 1, length
        )[0, 0]


class MixedBatches:
    """PEFT's `adapter_names`, a row for each model, and `generate` with a cache that lasts the episode."""

    def __init__(self, composer: Composer, adapters: Mapping[str, Path], device_config: DeviceConfig) -> None:
        base = load_model(composer.metadata.base, device_config)
        base.model.layers[-1].register_forward_hook(self._compose_states)
        base.get_input_embeddings().register_forward_pre_hook(self._record_padding_mask)
        (name, directory), *other_adapters = adapters.items()
        self._model = PeftModel.from_pretrained(base, directory, name, autocast_adapter_dtype=False)
        for name, directory in other_adapters:
            self._model.load_adapter(directory, name, autocast_adapter_dtype=False)
        self._composer = composer
        self._pad_token = base.config.vocab_size - 1
        self._device = device_config.device

    def start_episodes(self, episode_count: int) -> None:
        self._cache = DynamicCache()
        self._cached_tokens = torch.zeros(episode_count, 0, dtype=torch.long)
        self._attention_states = [_AttentionState(self._composer) for _ in range(episode_count)]

    @torch.inference_mode()
    def decide(self, prompts: Sequence[Prompt]) -> list[str]:
        cached_counts = (self._cached_tokens != self._pad_token).sum(1)
        new_tokens = [
            torch.tensor(prompt.tokens[count:]) for prompt, count in zip(prompts, cached_counts, strict=True)
        ]
        tokens = torch.cat(
            [self._cached_tokens, pad_sequence(new_tokens, True, self._pad_token, "left")], dim=1
        )
        model_count = len(prompts[0].world_models) + 1
        length = tokens.shape[1]
        rows = tokens.repeat_interleave(model_count, dim=0).to(self._device)
        self._prompts = prompts

        def constrain_logits(input_ids: Tensor, logits: Tensor) -> Tensor:
            allowed = (
                prompt.get_allowed_tokens(row[length:].tolist()) or {self._pad_token: 0}
                for prompt, row in zip(prompts, input_ids[::model_count], strict=True)
            )
            return torch.cat(list(map(_apply_penalties, logits.split(model_count), allowed, strict=True)))

        generated = self._model.generate(
            input_ids=rows,
            attention_mask=(rows != self._pad_token).long(),
            cache=self._cache,
            adapter_names=[name for prompt in prompts for name in ("__base__", *prompt.world_models)],
            logits_processor=LogitsProcessorList([constrain_logits]),
            eos_token_id=list({option[-1] for prompt in prompts for option in prompt.options}),
            pad_token_id=self._pad_token,
            max_new_tokens=64,
            do_sample=False,
        )[::model_count].cpu()
        self._cached_tokens = generated[:, :-1]
        commands = [tuple(row[row != self._pad_token].tolist()) for row in generated[:, length:]]
        return [prompt.options[command] for prompt, command in zip(prompts, commands, strict=True)]

    def _record_padding_mask(self, _: Any, inputs: tuple[Tensor]) -> None:
        self._token_mask = inputs[0] != self._pad_token

    def _compose_states(self, _: Any, __: Any, hidden: Tensor) -> None:
        count = len(self._attention_states)
        for state, prompt, rows, token_mask in zip(
            self._attention_states,
            self._prompts,
            hidden.chunk(count),
            self._token_mask.chunk(count),
            strict=True,
        ):
            if token_mask.any():
                rows[:, -1] = state.compute_last_state(
                    rows[0, token_mask[0]], rows[1:, token_mask[0]], prompt.priors
                )


class SeparateModels:
    """K + 1 full models without a cache, which process the whole transcript for every token."""

    def __init__(
        self, composer: Composer, directories: Mapping[str, Path], device_config: DeviceConfig
    ) -> None:
        def load_full_model(directory: Path) -> Any:
            if (directory / "config.json").exists():
                return load_model(directory, device_config)
            return PeftModel.from_pretrained(
                load_model(composer.metadata.base, device_config), directory
            ).merge_and_unload()

        self._composer = composer
        self._reasoner = load_model(composer.metadata.reasoner, device_config)
        self._models = {name: load_full_model(directory) for name, directory in directories.items()}
        self._norm = self._reasoner.model.norm
        for model in (self._reasoner, *self._models.values()):
            model.model.norm = torch.nn.Identity()

    @torch.inference_mode()
    def decide(self, prompt: Prompt) -> str:
        generated: list[int] = []
        while allowed := prompt.get_allowed_tokens(generated):
            tokens = torch.tensor([prompt.tokens + generated], device=self._reasoner.device)
            models = [self._reasoner, *(self._models[name] for name in prompt.world_models)]
            reasoner_states, *world_states = (model.model(tokens, use_cache=False)[0][0] for model in models)
            last_state = (
                _AttentionState(self._composer)
                .compute_last_state(reasoner_states, torch.stack(world_states), prompt.priors)
                .to(reasoner_states.dtype)
            )
            generated.append(
                int(_apply_penalties(self._reasoner.lm_head(self._norm(last_state)), allowed).argmax())
            )
        return prompt.options[tuple(generated)]


class ReasonerAlone:
    """`ModelRunner` with no world model. It follows given commands, to reach the same branch positions."""

    def __init__(self, source: str, device_config: DeviceConfig) -> None:
        self._runner = ModelRunner(source, device_config)

    def start_episodes(self, episode_count: int) -> None:
        self._sequences = [TokenSequence([])] * episode_count

    @torch.inference_mode()
    def follow_commands(self, prompts: Sequence[Prompt], commands: Sequence[str]) -> None:
        branch_prefixes = []
        for prompt, command in zip(prompts, commands, strict=True):
            chosen = next(tokens for tokens, text in prompt.options.items() if text == command)
            prefixes = [list(chosen[:depth]) for depth in range(len(chosen))]
            branch_prefixes.append(
                [prefix for prefix in prefixes if len(prompt.get_allowed_tokens(prefix)) > 1]
            )
        while active := [row for row, remaining in enumerate(branch_prefixes) if remaining]:
            for row in active:
                tokens = prompts[row].tokens + branch_prefixes[row][0]
                past = self._sequences[row]
                self._sequences[row] = TokenSequence(tokens, past, count_shared_prefix(past.tokens, tokens))
            sequences = [self._sequences[row] for row in active]
            for row, hidden in zip(
                active, select_last_states(self._runner.run(sequences), sequences), strict=True
            ):
                self._runner.compute_logits_on_cpu(
                    hidden, list(prompts[row].get_allowed_tokens(branch_prefixes[row].pop(0)))
                ).argmax()
