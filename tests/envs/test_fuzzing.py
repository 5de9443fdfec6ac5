"""Fuzz tests of input files, commands and observations. Every mutation is seeded."""

import copy
import json
import os
import random
import re
import time
from contextlib import contextmanager
from functools import cache

import pytest

from envs.tiny_house import build_tiny_graph, write_tiny_house
from wormi_envs.alfworld import ALFWorldEnv
from wormi_envs.alfworld.game_generator import GameGenerator
from wormi_envs.alfworld.splits import GameFilter
from wormi_envs.validation import MAX_FILE_BYTES
from wormi_envs.virtualhome import VirtualHomeEnv

JSON_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**30,
    "",
    " ",
    "x\ny",
    "\ud800",
    "x" * 5000,
    [],
    [[]],
    [None],
    {},
    {"a": 1},
]
TEXT_FRAGMENTS = [
    *'(){}"\\;#-?,. \n\t\0é٣\ud800',
    "\r\n",
    "{0}",
    "{o.x}",
    "(not ",
    "_bar_",
    "9" * 5000,
    "loc 1",
]
FILES = ["game.tw-pddl", "traj_data.json", "scenes/0.json", "tasks.json"]


@cache
def generate_game_source(number=0):
    return GameGenerator(GameFilter(rooms=("bathroom", "bedroom"))).load_game(number).source


@pytest.fixture
def root(tmp_path):
    (tmp_path / "game.tw-pddl").write_text(json.dumps(generate_game_source()))
    trajectory = {
        "turk_annotations": {"anns": [{"task_desc": "Tidy  up."}, {"task_desc": "Move the café's mug"}]}
    }
    (tmp_path / "traj_data.json").write_text(json.dumps(trajectory))
    return write_tiny_house(tmp_path)


def make_env(file):
    """Create an environment that reads `file`."""
    if file.name == "game.tw-pddl":
        return ALFWorldEnv(file)
    if file.name == "traj_data.json":
        return ALFWorldEnv(file.with_name("game.tw-pddl"), instructions="human")
    return VirtualHomeEnv(file.parent if file.name == "tasks.json" else file)


def run_episode(env):
    """Return the reset and step results of an episode that mixes expert and random actions."""
    rng = random.Random(0)
    results = [env.reset(seed=0)]
    for step in range(12):
        command = env.expert_action() if step % 4 < 3 else rng.choice(results[-1][-1]["admissible_commands"])
        results.append(env.step(command))
    return results


def run_or_get_error(file):
    """Return the episode's results, or the error message, which must be one short line naming `file`."""
    try:
        return run_episode(make_env(file))
    except ValueError as error:
        message = str(error)
    assert len(message.encode().splitlines()) == 1 and len(message) < 600, message
    # These errors concern a valid file: it has no task, or the expert can't parse its instruction.
    assert str(file) in message or re.search("no solvable task|instruction templates|no train house", message)
    return message


@contextmanager
def assert_cpu_time_limit():
    start = time.process_time()
    yield
    assert time.process_time() - start < 1.5


def mutate_text(text, rng):
    start = rng.randrange(len(text) + 1)
    end = start + rng.choice([0, 1, 1, 8, 60, len(text)])
    return text[:start] + rng.choice(["", text[start:end] * 2, rng.choice(TEXT_FRAGMENTS)]) + text[end:]


def mutate_json(value, rng):
    """Delete, duplicate, retype or corrupt one element of `value`, at any depth."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        value = copy.copy(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        elif isinstance(value, list) and rng.random() < 0.1:
            value.append(value[key])
        else:
            value[key] = mutate_json(value[key], rng)
        return value
    if isinstance(value, str | int) and rng.random() < 0.7:
        return mutate_text(value, rng) if isinstance(value, str) else rng.randrange(30)
    return rng.choice(JSON_VALUES)


def make_node(id_, name, *properties):
    return {"id": id_, "class_name": name, "properties": properties, "states": []}


def make_edge(source, relation, target):
    return {"from_id": source, "relation_type": relation, "to_id": target}


def add_to_scene(root, nodes, edges):
    graph = build_tiny_graph()
    file = root / "scenes/0.json"
    file.write_text(json.dumps({"nodes": graph["nodes"] + nodes, "edges": graph["edges"] + edges}))
    return file


@pytest.mark.parametrize("name", FILES)
class TestEveryFile:
    """Checks that apply to every type of input file."""

    def test_mutated_file_is_playable_or_rejected(self, root, name):
        file = root / name
        rng = random.Random(name)
        rejected_count = 0
        original = json.loads(file.read_text())
        for _ in range(80):
            file.write_text(json.dumps(mutate_json(original, rng)))
            if isinstance(run_or_get_error(file), str):
                rejected_count += 1
        assert rejected_count > 20

    def test_malformed_json_is_rejected(self, root, name):
        file = root / name
        rng = random.Random(name)
        original = file.read_bytes()
        truncated_contents = [original[: rng.randrange(len(original))] for _ in range(10)]
        invalid_items = json.dumps({key: [0.5] * 50_000 for key in json.loads(original)}).encode()
        for content in [
            *truncated_contents,
            rng.randbytes(999),
            b"[" * 10**5,
            b'{"a":' * 10**5,
            b"9" * 10**5,
            invalid_items,
        ]:
            file.write_bytes(content)
            with assert_cpu_time_limit():
                assert str(file) in run_or_get_error(file)

    def test_oversized_file_or_fifo_is_rejected(self, root, name):
        file = root / name
        os.truncate(file, MAX_FILE_BYTES + 1)
        assert "larger than 4 MiB" in run_or_get_error(file)
        file.unlink()
        os.mkfifo(file)
        assert "not a regular file" in run_or_get_error(file)

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_byte_order_mark_and_crlf_are_ignored(self, root, name, encoding):
        file = root / name
        original = run_episode(make_env(file))
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False)
        file.write_text(re.sub(r"(?<!\\)\\n", r"\\r\\n", text), encoding, newline="\r\n")
        assert run_episode(make_env(file)) == original


class TestGames:
    """Mutations of an ALFWorld game."""

    @pytest.mark.parametrize("number", range(4))
    def test_corrupt_token_is_rejected_or_has_no_effect(self, root, number):
        file = root / "game.tw-pddl"
        rng = random.Random(number)
        problem = generate_game_source(number)["pddl_problem"]
        file.write_text(json.dumps(generate_game_source(number)))
        original = run_episode(make_env(file))
        words = list(re.finditer(r"[^\s()]+|[()]", problem))
        for word in rng.sample(words, 40) + words[-20:]:
            corrupted = problem[: word.start()] + rng.choice(["", f"{word[0]}x"]) + problem[word.end() :]
            file.write_text(json.dumps(generate_game_source(number) | {"pddl_problem": corrupted}))
            result = run_or_get_error(file)
            assert isinstance(result, str) or result == original, word

    @pytest.mark.parametrize(
        ("part", "pattern", "replacement", "cause"),
        [
            ("pddl_problem", r"\(inReceptacle \?o1.*", "", "parentheses"),
            ("pddl_problem", r"\(inReceptacle \?o1 \?r\)", r"(not \g<0>)", "none of the six"),
            (
                "pddl_problem",
                r"\(inReceptacle \?o1 \?r\)",
                r"(isHot ?o1) \g<0>",
                "not that of its instruction",
            ),
            ("pddl_problem", r"\?o1 \w+Type", "?o1 UnicornType", "lacks the goal's 'unicorn'"),
            ("pddl_problem", r"\(pickupable \w+\)", r"(not \g<0>)", "not 'pickupable'"),
            ("pddl_problem", r"\(inReceptacle (\w+) (\w+)\)", r"(inReceptacle \2 \1)", "declared object"),
            ("pddl_problem", r"\(:init", "(:init (atLocation agent1 loc_bar_0)", "start at one location"),
            (
                "pddl_problem",
                r"\(receptacleAtLocation (\w+) \w+\)",
                r"\g<0> (receptacleAtLocation \1 loc_bar_start)",
                "two facts",
            ),
            ("pddl_problem", "_bar_000", "", "<class>_bar_<position>"),
            ("pddl_problem", ":objects", ":objects" + "".join(f" a{n}" for n in range(2000)), "2000 names"),
            ("grammar", r"move \{o\} to", "move {o} {o:999999999} to", "unknown fields"),
            ("grammar", "You arrive at", "{x}", "unknown fields"),
            ("grammar", "Your task", "Our task", "rule task"),
            ("grammar", r"(?s)action help.*", "action he", "truncated"),
        ],
        ids=lambda value: value[:20],
    )
    def test_invalid_game_error_names_the_cause(self, root, part, pattern, replacement, cause):
        file = root / "game.tw-pddl"
        file.write_text(
            json.dumps(
                generate_game_source() | {part: re.sub(pattern, replacement, generate_game_source()[part])}
            )
        )
        assert cause in run_or_get_error(file)

    @pytest.mark.parametrize(
        "addition", ["; (holds agent1 x) :)\n", "(= (total-cost) 0)", "( examined  loc_bar_start )"]
    )
    def test_comments_costs_and_unused_facts_are_ignored(self, root, addition):
        file = root / "game.tw-pddl"
        original = run_episode(make_env(file))
        problem = generate_game_source()["pddl_problem"].replace("(:init", f"(:init {addition}")
        file.write_text(json.dumps(generate_game_source() | {"pddl_problem": problem}))
        assert run_episode(make_env(file)) == original

    def test_symlink_cycle_lists_a_game_once(self, root):
        (root / "again").symlink_to(root)
        (root / "scenes/up").symlink_to(root)
        assert ALFWorldEnv(root).task_count == 1


class TestScenes:
    """Mutations of a VirtualHome scene graph or task list."""

    @pytest.mark.parametrize(
        ("nodes", "edges", "cause"),
        [
            ([make_node(5, "cat")], [], "two nodes have the id 5"),
            ([make_node("99", "cat")], [], "nodes.23.id"),
            ([make_node(99, "cat") | {"properties": "GRABBABLE"}], [], "nodes.23.properties"),
            ([make_node(99, "kitchen")], [], "both called kitchen"),
            ([make_node(99, "attic"), make_node(98, "cat")], [make_edge(98, "INSIDE", 99)], "in no room"),
            ([], [make_edge(5, "ON", 99)], "no node"),
            ([], [make_edge(5, "0N", 6)], "unknown relation '0N'"),
            ([make_node(n, "cat") for n in range(99, 5099)], [], "at most 5000"),
            ([make_node(n, f"cat{n}") for n in range(99, 400)], [], "300 classes"),
            (
                [make_node(n, "cat") for n in range(99, 2100)],
                [make_edge(n, "ON", n + 1) for n in range(99, 2099)],
                "32 deep",
            ),
        ],
    )
    def test_invalid_scene_error_names_the_cause(self, root, nodes, edges, cause):
        with assert_cpu_time_limit():
            assert cause in run_or_get_error(add_to_scene(root, nodes, edges))

    def test_containment_cycles_are_accepted(self, root):
        ids = range(99, 119)
        edges = [make_edge(a, relation, b) for a in ids for b in [1, *ids] for relation in ("ON", "INSIDE")]
        with assert_cpu_time_limit():
            assert run_episode(
                make_env(add_to_scene(root, [make_node(n, "cat", "GRABBABLE") for n in ids], edges))
            )

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"seen_scenes": "01"}, "seen_scenes"),
            ({"seen_scenes": [0, "0"]}, "listed twice"),
            ({"seen_scenes": list(range(50_000)), "unseen_scenes": list(range(-50_000, 0))}, "no graph"),
            (
                {"tasks": [{"instruction": "Open box", "goal": [["box", "is", "open"]], "seen": "no"}]},
                "0.seen",
            ),
        ],
    )
    def test_invalid_task_list_error_names_the_cause(self, root, change, cause):
        file = root / "tasks.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        with assert_cpu_time_limit():
            assert cause in run_or_get_error(file)

    def test_task_list_raises_when_symlink_is_broken(self, root):
        (root / "tasks.json").unlink()
        (root / "tasks.json").symlink_to(root / "gone")
        with pytest.raises(FileNotFoundError, match=r"tasks\.json"):
            VirtualHomeEnv(root)


@pytest.mark.parametrize("name", ["game.tw-pddl", "tasks.json"])
class TestText:
    """Mutations of commands and observations."""

    def test_command_is_admissible_or_rejected(self, root, name):
        env = make_env(root / name)
        rng = random.Random(0)
        _, info = env.reset(seed=0)
        for _ in range(500):
            admissible = info["admissible_commands"]
            command = mutate_text(rng.choice([env.expert_action(), *admissible]), rng)
            observation, *_, next_info = env.step(command)
            if " ".join(command.split()) not in admissible:
                assert observation.startswith("Nothing happens.") and next_info == info
            info = next_info

    def test_transcript_accepts_mutated_text(self, root, name):
        env = make_env(root / name)
        rng = random.Random(0)
        results = run_episode(env)
        for _ in range(100):
            first_observation, next_observation = (
                mutate_text(result[0], rng) for result in (results[0], rng.choice(results))
            )
            check_transcript(
                env,
                first_observation,
                mutate_text(rng.choice(results[0][1]["admissible_commands"]), rng),
                next_observation,
            )

    def test_transcript_runs_in_linear_time(self, root, name):
        env = make_env(root / name)
        words = ["".join(chr(97 + int(digit)) for digit in str(n)) for n in range(10_000, 30_000)]
        task = f"Task: Your task is to: {' '.join(words)}\n"
        triples = "".join(f"({word}, on, {word})" for word in words)
        repeated_texts = [fragment * 20_000 for fragment in ("a", "a ", "(a, ", "1", " ", "\n", "you see ")]
        with assert_cpu_time_limit():
            check_transcript(env, task + triples, "open box", "you see " + " 1, z".join(words) + triples)
        with assert_cpu_time_limit():
            for text in repeated_texts:
                check_transcript(env, f"Task: Your task is to: put a {text}", f"go to {text}", text)


def check_transcript(env, first_observation, command, observation):
    transcript = env.transcript(first_observation)
    written = [transcript.expand(transcript.shorten(command)), transcript.record(command, observation)]
    written += [
        transcript.opening,
        transcript.instruction(first_observation),
        *transcript.objects(observation),
    ]
    assert all(isinstance(text, str) for text in [*written, *transcript.things(observation)])
    assert isinstance(transcript.shows(command), bool)


def test_renderer_accepts_oversized_observations():
    with assert_cpu_time_limit():
        VirtualHomeEnv.transcript.picture(f"(character, inside, {'a' * 2**20})({'é' * 2**20}, on, b)")
        VirtualHomeEnv.transcript.picture("".join(f"(a, on, b{n})" for n in range(20_000)))
