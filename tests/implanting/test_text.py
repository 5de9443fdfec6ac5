"""The text format of episodes: segments, training targets, and alignment between two tokenizers."""

from itertools import permutations

import pytest

from wormi_envs import Transcript
from wormi_ray.implanting.composer.token_alignment import TokenAligner
from wormi_ray.implanting.data.formatting import EpisodeFormatter
from wormi_ray.implanting.data.samples import FormattedEpisode, TokenBatch, flatten_targets
from wormi_ray.lm.tokenizer import get_tokenizer

SEGMENTS = ["farm. fetch hay\n", "go coop\t", " nothing\n", "go barn\t", " you see hay\n"]


def test_formatter_neutralizes_separators_and_special_tokens(models):
    formatter = EpisodeFormatter.from_history(Transcript, ["fetch\thay\n<s>", "a\r\nb"], ["go\tbarn\n"])
    assert formatter.segments == ["fetch hay <s>\n", "go barn\t", " a b\n"]
    tokenizer = get_tokenizer(models["base"])
    assert tokenizer.start_token not in tokenizer.encode_segments(formatter.segments)[1:]


def test_batch_has_targets_for_all_objectives_except_noise_actions(models):
    tokenizer = get_tokenizer(models["base"])
    batch = TokenBatch(tokenizer)
    batch.add_episode(FormattedEpisode(SEGMENTS[:2], [True], [{}]))
    batch.add_episode(
        FormattedEpisode(SEGMENTS, [False, True], [{}, {"go": ["barn", "coop"]}]), [(1, "go"), (0, "take")]
    )
    contexts = [
        sequence.tokens[: end + 1]
        for sequence in batch.sequences
        for end in range(sequence.start, len(sequence.tokens))
    ]
    actual = [
        (span.objective, tokenizer.decode(contexts[span.row][1:]), tokenizer.decode(span.tokens))
        for span in batch.target_spans
    ]
    assert actual == [
        ("behaviour", SEGMENTS[0], "go coop\t"),
        ("dynamics", "".join(SEGMENTS[:2]), " nothing\n"),
        ("behaviour", "".join(SEGMENTS[:3]), "go barn\t"),
        ("dynamics", "".join(SEGMENTS[:4]), " you see hay\n"),
        ("affordance", "".join(SEGMENTS[:3]) + "?go\t", " barn\t coop\t\n"),
        ("affordance", SEGMENTS[0] + "?take\t", "\n"),
    ]
    rows, targets = flatten_targets(batch.target_spans[4:5], "cpu")
    assert contexts[rows[-1]][-len(targets) + 1 :] == targets[:-1].tolist()


def list_contexts(aligner, segments, partial_command, start=0):
    tokens, positions = aligner.align(segments, partial_command, start)
    return [[*tokens[: position.prefix_length], *position.suffix] for position in positions]


@pytest.mark.parametrize(("reasoner", "world_model"), list(permutations(["base", "other", "metaspace"], 2)))
def test_aligner_gives_same_context_in_training_and_decoding(models, reasoner, world_model):
    reasoner_tokenizer = get_tokenizer(models[reasoner])
    world_tokenizer = get_tokenizer(models[world_model])
    aligner = TokenAligner(reasoner_tokenizer, world_tokenizer)
    tokens = reasoner_tokenizer.encode_segments(SEGMENTS)
    training_contexts = list_contexts(aligner, SEGMENTS, ())
    assert len(training_contexts) == len(tokens)
    assert training_contexts[-1] == world_tokenizer.encode_segments(SEGMENTS)
    for position, context in enumerate(training_contexts):
        expected_text = reasoner_tokenizer.decode(tokens[1 : position + 1]).replace(" ", "")
        assert world_tokenizer.decode(context[1:]).replace(" ", "") == expected_text
    command = reasoner_tokenizer.encode(SEGMENTS[3])
    history_length = len(reasoner_tokenizer.encode_segments(SEGMENTS[:3]))
    for decoded_count in range(len(command) + 1):
        decoding_contexts = list_contexts(aligner, SEGMENTS[:3], command[:decoded_count], start=2)
        assert decoding_contexts == training_contexts[2 : history_length + decoded_count]
