"""Forward passes and caches are bounded by tokens, short requests go first, and no decision changes."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import errands
from tiny_models import write_model
from wormi_envs import Transcript
from wormi_ray.implanting.agent import ComposedAgent
from wormi_ray.implanting.baselines.cached_runner import CachedModelRunner
from wormi_ray.implanting.baselines.saycanpay import PayoffHead, SayCanPayAgent
from wormi_ray.implanting.baselines.single_model import SingleModelAgent
from wormi_ray.implanting.composer.metadata import ComposerMetadata
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.implanting.config import DecodingConfig, TextRetrievalConfig
from wormi_ray.implanting.embedder import TextEmbedder, get_embedder
from wormi_ray.implanting.retrieval import StepRetriever
from wormi_ray.implanting.world_models.providers import LocalWorldModels, RemoteWorldModels
from wormi_ray.library.executor import LocalExecutor
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.lm.limits import TokenLimits
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.prefill import recomputes_prefix
from wormi_ray.lm.scheduler import Call, Scheduler
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput

CPU = DeviceConfig("cpu", "fp32")
COMMANDS = [f"go {location}" for location in errands.LOCATIONS] + ["take hay", "take rope"]
UNLIMITED = TokenLimits(chunk_tokens=10**6, cache_tokens=10**9)
SHORT_REQUEST = DecisionRequest(["farm. fetch hay"], [], COMMANDS)
K = 2


def create_request(step_count, seed=0):
    """Return an episode that moves between sites, so that the retrieved world models change along it."""
    rng = random.Random(seed)
    sites = rng.choices(list(errands.SITES), k=step_count)
    observations = ["fetch", *(f"{site}. {', '.join(errands.SITES[site])}" for site in sites)]
    return DecisionRequest(observations, rng.choices(COMMANDS, k=step_count), COMMANDS)


def write_adapters(base, directory):
    entries = {}
    for seed, name in enumerate(errands.SITES):
        torch.manual_seed(seed)
        config = LoraConfig(r=2, layers_to_transform=[2], init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(directory / name)
        entries[name] = SimpleNamespace(
            directory=directory / name, manifest=SimpleNamespace(kind="adapter", base_source=base)
        )
    return entries


@pytest.fixture(scope="module")
def build_agent(models, tmp_path_factory):
    """Return a factory of agents with random weights, whose adapters leave two shared layers."""
    padded_base = write_model(tmp_path_factory.mktemp("bloom"), "bloom", hidden_size=64)
    libraries = {
        base: write_adapters(base, tmp_path_factory.mktemp("library"))
        for base in (models["base"], padded_base)
    }

    def build(kind, **decoding):
        torch.manual_seed(0)
        base = padded_base if kind.startswith("padded") else models["base"]
        decoding_config = DecodingConfig(**decoding)
        if kind.endswith("single"):
            return SingleModelAgent(
                CachedModelRunner(ModelRunner(base, CPU)), None, Transcript, decoding_config
            )
        if kind.endswith("saycanpay"):
            payoff_head = PayoffHead(CachedModelRunner(ModelRunner(base, CPU)))
            torch.nn.init.normal_(payoff_head.head.weight)
            return SayCanPayAgent(
                payoff_head, 4, CachedModelRunner(payoff_head.model.runner), None, Transcript, decoding_config
            )
        world_models = LocalWorldModels(libraries[base], CPU)
        reasoner = ModelRunner(models["other"], CPU) if kind == "mixed" else world_models.base
        if kind == "remote":
            loaders = {
                name: partial(LocalWorldModels, {name: entry}, CPU) for name, entry in libraries[base].items()
            }
            world_models = RemoteWorldModels(LocalExecutor(loaders))
        metadata = ComposerMetadata(
            base=base,
            reasoner=reasoner.source,
            world_width=64,
            width=reasoner.hidden_size,
            heads=4,
            layers=[(1, 0), (2, 1)] if kind == "mixed" else [(2, 1)],
        )
        torch.manual_seed(0)
        composer = Composer(metadata, gain=1.0)
        for pair in composer.pairs:
            torch.nn.init.normal_(pair.world_query.weight, std=0.5)
        config = TextRetrievalConfig(k=K, embedder=models["embedder"], sharpness=1)
        prototypes = {
            name: get_embedder(config.embedder).embed([name, *entities])
            for name, entities in errands.SITES.items()
        }
        retriever = StepRetriever(PrototypeRetriever(prototypes, config), Transcript, config)
        return ComposedAgent(reasoner, composer, world_models, retriever, Transcript, decoding_config)

    return build


@pytest.fixture
def forward_passes(monkeypatch):
    """Record the start and the end of each sequence of each forward pass."""
    recorded = []
    run = ModelRunner.run

    def record_call(runner, sequences, *args, **kwargs):
        recorded.append([(sequence.start, len(sequence.tokens)) for sequence in sequences])
        return run(runner, sequences, *args, **kwargs)

    monkeypatch.setattr(ModelRunner, "run", record_call)
    return recorded


def count_new_tokens(sequences):
    return sum(end - start for start, end in sequences)


def flatten_decisions(decisions):
    return [
        value
        for decision in decisions
        for value in (
            decision.action,
            *(field for model in decision.world_models for field in vars(model).values()),
        )
    ]


@torch.inference_mode()
def list_completion_order(agent, first_requests, later_requests):
    """Start `first_requests`, add `later_requests` after two steps, and list keys as they finish."""
    scheduler = Scheduler(agent.limits)
    order = []
    for requests, step_count in ((first_requests, 2), (later_requests, 10_000)):
        for key, request in requests.items():
            scheduler.add(key, agent.decide_in_steps(request))
        for _ in range(step_count):
            for key, result in scheduler.step().items():
                assert not isinstance(result, Exception), result
                order.append(key)
    return order


KINDS = ["fused", "remote", "mixed", "padded", "single", "padded-single", "saycanpay", "padded-saycanpay"]


@pytest.mark.parametrize("kind", KINDS)
def test_decide_is_unchanged_by_chunks_eviction_and_batching(build_agent, kind):
    requests = [
        create_request(2),
        SHORT_REQUEST,
        create_request(3, seed=1),
        create_request(5),
        create_request(1, seed=2),
    ]
    requests.append(replace(requests[0], exclude=["farm", "port", "mine"]))
    agent = build_agent(kind)
    assert recomputes_prefix(agent._runner) == kind.startswith("padded")
    # Random weights may always prefer one command, so the logits at each branch of the trie are compared too.
    logits = []
    compute_logits = agent._runner.compute_logits_on_cpu

    def record_logits(hidden, tokens):
        logits.extend((values := compute_logits(hidden, tokens)).tolist())
        return values

    agent._runner.compute_logits_on_cpu = record_logits
    agent.limits = UNLIMITED
    expected = [agent.decide([replace(request, episode=index)])[0] for index, request in enumerate(requests)]
    expected_logits = sorted(logits)
    assert len(set(expected_logits)) >= 10
    for limits in (
        TokenLimits(chunk_tokens=13, cache_tokens=1),
        TokenLimits(chunk_tokens=16, cache_tokens=1000),
    ):
        agent.limits = limits
        logits.clear()
        # All but one share their first observation, and so their default cache key.
        actual = agent.decide(requests)
        assert sorted(logits) == pytest.approx(expected_logits, abs=1e-4)
        assert flatten_decisions(actual) == pytest.approx(flatten_decisions(expected), abs=1e-4)


def test_decide_is_unchanged_by_chunks_when_unconstrained(build_agent):
    agent = build_agent("fused", constrained=False, max_tokens=4)
    requests = [create_request(6), SHORT_REQUEST]
    expected = [agent.decide([replace(request, episode=index)])[0] for index, request in enumerate(requests)]
    agent.limits = TokenLimits(chunk_tokens=8, cache_tokens=1000)
    assert flatten_decisions(agent.decide(requests)) == pytest.approx(flatten_decisions(expected), abs=1e-4)


@pytest.mark.parametrize("kind", ["fused", "remote", "single", "saycanpay"])
def test_decide_chunks_without_recomputing_tokens(build_agent, forward_passes, kind):
    agent = build_agent(kind)
    request = create_request(20)
    token_counts = []
    for episode, limits in enumerate((UNLIMITED, TokenLimits(chunk_tokens=16, cache_tokens=1000))):
        agent.limits = limits
        forward_passes.clear()
        agent.decide([replace(request, episode=episode)])
        token_counts.append(list(map(count_new_tokens, forward_passes)))
    unchunked, chunked = token_counts
    assert max(unchunked) > 150 and max(chunked) <= 2 * 16 and sum(chunked) == sum(unchunked)


def test_decide_bounds_batch_tokens_when_requests_are_many(build_agent, forward_passes):
    agent = build_agent("fused")
    agent.limits = TokenLimits(chunk_tokens=8, cache_tokens=10_000)
    forward_passes.clear()
    agent.decide([SHORT_REQUEST] * 40)
    assert 8 < max(map(count_new_tokens, forward_passes)) <= agent.limits.batch_tokens + 8


def test_decide_bounds_padded_positions(build_agent, forward_passes):
    agent = build_agent("padded")
    agent.limits = TokenLimits(chunk_tokens=8, cache_tokens=10_000)
    forward_passes.clear()
    agent.decide([create_request(15), *[SHORT_REQUEST] * 4])
    assert (
        128
        < max(len(sequences) * max(end for _, end in sequences) for sequences in forward_passes)
        <= agent.limits.padded_tokens
    )


def test_decide_bounds_positions_copied_by_branches(build_agent, monkeypatch):
    agent = build_agent("mixed")
    agent.limits = TokenLimits(chunk_tokens=8, cache_tokens=10_000)
    copied_counts = []
    compute_states = ModelRunner.compute_hidden_states

    def record_call(runner, sequences, *args):
        copied_counts.append(sum(sequence.start for sequence in sequences if sequence.parent in sequences))
        return compute_states(runner, sequences, *args)

    monkeypatch.setattr(ModelRunner, "compute_hidden_states", record_call)
    agent.decide([create_request(6)])
    assert (
        sum(copied_counts) > 4 * agent.limits.padded_tokens
        and max(copied_counts) <= agent.limits.padded_tokens
    )


@pytest.mark.parametrize("kind", ["fused", "remote", "single"])
def test_caches_respect_token_limit(build_agent, kind):
    agent = build_agent(kind)
    agent.limits = TokenLimits(chunk_tokens=64, cache_tokens=150)
    world_models = getattr(agent, "_world_models", None)
    caches = {agent._cache: 150}
    if kind == "fused":
        caches[world_models._cache] = 150 * (K + 2)
    elif kind == "remote":
        caches |= {provider._cache: 150 * 3 for provider in world_models._executor.models.values()}
    for seed in range(6):
        agent.decide([replace(create_request(12, seed), episode=seed)])
        for cache, limit in caches.items():
            sequences = [sequence for episode in cache._episodes.values() for sequence in episode.values()]
            assert sum(len(sequence.tokens) for sequence in sequences) == cache.token_count <= limit
    assert agent._cache.token_count > 75


def test_decide_reuses_all_caches_when_batch_has_thirty_episodes(build_agent, forward_passes):
    agent = build_agent("fused")
    openings = [f"farm. fetch hay {episode}" + " nothing" * 200 for episode in range(30)]
    agent.decide([DecisionRequest([text], [], COMMANDS[:2], episode=text) for text in openings])
    forward_passes.clear()
    agent.decide([DecisionRequest([text, ""], ["take hay"], COMMANDS[:2], episode=text) for text in openings])
    batch_sizes = list(map(len, forward_passes))
    assert batch_sizes == [30, 30 * (K + 1), 30]  # shared layers, world models, reasoner
    assert min(start for sequences in forward_passes for start, _ in sequences) > 200


def test_decide_starts_with_cached_episodes_when_not_all_fit(build_agent, forward_passes):
    agent = build_agent("single")
    agent.limits = TokenLimits(chunk_tokens=256, cache_tokens=1000)
    requests = [
        DecisionRequest(["fetch" + " nothing" * 100], [], COMMANDS[:2], episode=index) for index in range(12)
    ]
    agent.decide(requests)
    forward_passes.clear()
    agent.decide(requests)
    assert sum(start > 0 for sequences in forward_passes for start, _ in sequences) == 9


@pytest.mark.parametrize("kind", ["fused", "remote", "single", "saycanpay"])
def test_scheduler_finishes_short_request_before_earlier_long_requests(build_agent, kind):
    agent = build_agent(kind)
    agent.limits = TokenLimits(chunk_tokens=16, cache_tokens=200)
    long_requests = {seed: replace(create_request(10, seed), episode=seed) for seed in range(2)}
    assert list_completion_order(agent, long_requests, {"short": SHORT_REQUEST}) == ["short", 0, 1]


@pytest.mark.parametrize(
    "large_request",
    [
        DecisionRequest(["farm"], [], [f"go {index}" + " barn" * 190 for index in range(1500)]),
        DecisionRequest([",".join(map(chr, range(0x100, 0x1A0)))], [], COMMANDS),
    ],
    ids=["commands", "objects"],
)
def test_scheduler_finishes_short_request_during_long_preprocessing(build_agent, monkeypatch, large_request):
    monkeypatch.setattr("wormi_ray.lm.scheduler.TIME_SLICE", 2**15)
    agent = build_agent("fused")
    scheduler = Scheduler(replace(agent.limits, chunk_tokens=10**6))
    scheduler.add("large", agent.decide_in_steps(large_request))
    scheduler.add("short", agent.decide_in_steps(SHORT_REQUEST))
    with torch.inference_mode():
        while not (finished := scheduler.step()):
            pass
    assert list(finished) == ["short"] and scheduler._jobs["large"].blocked_on is None


def test_allocate_tokens_advances_oldest_and_shortest_long_sequences():
    limits = TokenLimits(chunk_tokens=10, cache_tokens=1)
    assert limits.allocate_tokens([900, 500, 20, 7, 10]) == [5, 0, 5, 7, 10]


def test_scheduler_fails_only_the_request_whose_call_raises():
    def invert_all(numbers):
        return [1 / number for number in numbers]

    def invert(number):
        return (yield Call(invert_all, number))

    scheduler = Scheduler(UNLIMITED)
    for number in (2, 0, 4):
        scheduler.add(number, invert(number))
    results = scheduler.step()
    assert isinstance(results.pop(0), ZeroDivisionError) and results == {2: 0.5, 4: 0.25}


@pytest.mark.parametrize("kind", ["fused", "single"])
@pytest.mark.parametrize(("count", "length"), [(256, 20_000), (256, 1000), (1, 5_000_000)])
def test_decide_rejects_oversized_transcript_early(
    build_agent, monkeypatch, forward_passes, kind, count, length
):
    agent = build_agent(kind)
    lengths = []
    encode = SegmentTokenizer._encode
    monkeypatch.setattr(
        SegmentTokenizer, "_encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    observations = [f"{kind} {index}" + " hay" * (length // 4) for index in range(count)]
    forward_passes.clear()
    with pytest.raises(BadInput, match="observations: the transcript has more than 512 tokens"):
        agent.decide([DecisionRequest(observations, ["go barn"] * (count - 1))])
    assert 0 < sum(lengths) <= 16 * 512 and not forward_passes


def test_decide_rejects_command_beyond_context_before_forward_pass(build_agent, forward_passes):
    agent = build_agent("fused")
    forward_passes.clear()
    with pytest.raises(BadInput, match="reads at most 512"):
        agent.decide([DecisionRequest(["fetch" + " hay" * 400], [], ["go" + " barn" * 200])])
    assert not forward_passes


def test_tokenizer_cache_is_bounded_by_size(models, monkeypatch):
    monkeypatch.setattr("wormi_ray.lm.tokenizer._CACHE_SIZE", 5000)
    tokenizer = SegmentTokenizer(models["base"])
    for length in (*range(200, 220), 5000):
        assert len(tokenizer.encode(" hay" * length)) == length
    assert 2000 < sum(len(text) + len(tokens) for text, (tokens, _) in tokenizer._cache.items()) <= 5000


def test_embedder_cache_holds_no_text(models):
    text_embedder = TextEmbedder(models["embedder"])
    text_embedder.embed(["hay " * 5000, "rope"])
    assert list(map(len, text_embedder._cache)) == [32, 32]


def test_cache_limit_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORMI_CACHE_TOKENS", "100000")
    assert TokenLimits.for_device(torch.device("cpu")).cache_tokens == 100_000
    monkeypatch.setenv("WORMI_CACHE_TOKENS", "many")
    with pytest.raises(BadInput, match="WORMI_CACHE_TOKENS is 'many'"):
        TokenLimits.for_device(torch.device("cpu"))
