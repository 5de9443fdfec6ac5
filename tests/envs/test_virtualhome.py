"""VirtualHome's rules, engines, splits, expert, transcript and error messages."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from envs.tiny_house import ROOMS, build_tiny_graph, write_tiny_house
from wormi_envs.virtualhome import VirtualHomeEnv
from wormi_envs.virtualhome.splits import SPLITS

STEP_LIMIT = 30
VERBS = {"walk", "grab", "open", "put", "putin", "switchon"}

requires_executor = pytest.mark.skipif(
    not importlib.util.find_spec("virtualhome"), reason="needs virtualhome"
)
requires_data = pytest.mark.skipif(not os.environ.get("VIRTUALHOME_DATA"), reason="needs VIRTUALHOME_DATA")


@pytest.fixture
def tiny_root(tmp_path):
    return write_tiny_house(tmp_path)


@pytest.fixture(params=["tiny", pytest.param("real", marks=requires_data)])
def scenes(request, tiny_root):
    return tiny_root if request.param == "tiny" else None


def list_task_ids(env):
    return [env.reset(seed=seed)[1]["task_id"] for seed in range(env.task_count)]


def reset_to_task(scenes, task_id, room, **kwargs):
    """Return an environment reset to `task_id` in `room`, with its observation and info."""
    env = VirtualHomeEnv(scenes, **kwargs)
    first_seed = list_task_ids(env).index(task_id)
    for cycle in range(100):
        observation, info = env.reset(seed=first_seed + cycle * env.task_count)
        if f"(character, inside, {room})" in observation:
            return env, observation, info
    raise AssertionError(f"no episode of {task_id} starts in the {room}")


def execute_commands(env, *commands):
    """Execute `commands`, assert that each succeeds, and return the last observation and info."""
    for command in commands:
        observation, _, _, _, info = env.step(command)
        assert not observation.startswith("Nothing happens"), command
    return observation, info


def is_rejected(env, command):
    return env.step(command)[0].startswith("Nothing happens")


def run_expert(env):
    return any(env.step(env.expert_action())[2] for _ in range(STEP_LIMIT))


def sample_admissible_command(info, rng):
    """Sample an admissible command, verb first, because nearly all of them are `walk`."""
    verb = rng.choice(sorted({command.split()[0] for command in info["admissible_commands"]}))
    return rng.choice([command for command in info["admissible_commands"] if command.split()[0] == verb])


def sample_arbitrary_command(observation, rng):
    """Sample a mostly inadmissible command, which names nearby or held objects half of the time."""
    nearby_names = re.findall(r"\(character, \w+, (\w+)\)", observation)
    names = rng.choice([nearby_names, [*re.findall(r"\((\w+),", observation), "unicorn"]])
    verb = rng.choice(sorted(VERBS))
    return " ".join([verb, *rng.choices(names, k=2 if verb.startswith("put") else 1)])


def record_expert_transcript(env, observation):
    transcript = env.transcript(observation)
    lines = [transcript.opening]
    won = False
    while not won:
        command = env.expert_action()
        assert transcript.shows(command)
        assert transcript.expand(transcript.shorten(command)) == command
        observation, _, won, _, _ = env.step(command)
        lines.append(f"{command} | {transcript.record(command, observation)}".strip())
    return lines


class TestGymnasium:
    @pytest.mark.parametrize("engine", ["fast", pytest.param("stock", marks=requires_executor)])
    def test_env_passes_checker(self, tiny_root, engine):
        env = gym.make("wormi_envs:wormi/VirtualHome-v0", scenes=tiny_root, engine=engine)
        check_env(env.unwrapped)
        assert env.spec.max_episode_steps == STEP_LIMIT

    def test_seed_determines_episode(self, tiny_root):
        assert VirtualHomeEnv(tiny_root).reset(seed=7) == VirtualHomeEnv(str(tiny_root)).reset(seed=7)

    def test_reset_discards_previous_episode_state(self, tiny_root):
        env = VirtualHomeEnv(tiny_root)
        for seed in range(env.task_count):
            initial_result = env.reset(seed=seed)
            assert run_expert(env)
            assert env.reset(seed=seed) == initial_result


class TestRules:
    def test_subgoals_lead_to_success(self, tiny_root):
        env, observation, info = reset_to_task(tiny_root, "0/place_in/apple/fridge", "kitchen")
        assert observation.startswith("Task: Place apple in fridge\nRooms: bathroom, bedroom, kitchen,")
        assert (info["task_type"], info["subgoals_done"], info["subgoals_total"]) == ("place_in", 0, 2)
        assert is_rejected(env, "grab apple")
        assert execute_commands(env, "walk apple", "grab apple", "walk fridge")[1]["subgoals_done"] == 1
        assert is_rejected(env, "putin apple fridge")
        execute_commands(env, "open fridge")
        observation, reward, terminated, _, info = env.step("putin apple fridge")
        assert "(apple, inside, fridge)" in observation
        assert (reward, terminated, info["subgoals_done"]) == (1.0, True, 2)

    def test_closed_container_hides_contents(self, tiny_root):
        env, *_ = reset_to_task(tiny_root, "0/turn_on/tv", "kitchen")
        assert "milk" not in str(execute_commands(env, "walk fridge"))
        assert is_rejected(env, "grab milk")
        assert is_rejected(env, "walk milk")
        observation, info = execute_commands(env, "open fridge")
        assert "(milk, inside, fridge)" in observation
        assert "grab milk" in info["admissible_commands"]

    def test_commands_name_only_rooms_and_observed_objects(self, scenes):
        env = VirtualHomeEnv(scenes)
        rng = random.Random(0)
        for seed in range(10):
            observation, info = env.reset(seed=seed)
            seen = set(re.findall(r"\w+", observation.partition("\n")[2]))
            for _ in range(STEP_LIMIT):
                assert {
                    name for command in info["admissible_commands"] for name in command.split()[1:]
                } <= seen
                observation, info = execute_commands(env, sample_admissible_command(info, rng))
                seen |= set(re.findall(r"\w+", observation.partition("\n")[2]))

    def test_objects_in_visited_rooms_are_hidden_but_addressable(self, tiny_root):
        env, observation, _ = reset_to_task(tiny_root, "0/open/fridge", "kitchen")
        assert "tv" not in observation
        assert is_rejected(env, "walk tv")
        assert "tv" not in execute_commands(env, "walk livingroom", "walk bedroom")[0]
        assert "(character, inside, livingroom)" in execute_commands(env, "walk tv")[0]

    @pytest.mark.parametrize("room", ["bedroom", "livingroom"])
    def test_name_binds_to_nearest_instance(self, tiny_root, room):
        env, *_ = reset_to_task(tiny_root, "0/place_in/book/bookshelf", "livingroom")
        observation, _ = execute_commands(env, "walk bedroom", f"walk {room}", "walk book", "grab book")
        assert f"(character, inside, {room})" in observation
        assert execute_commands(env, "walk bookshelf", "putin book bookshelf")[1]["won"]

    def test_open_fails_when_hands_are_full_or_appliance_is_on(self, tiny_root):
        env, *_ = reset_to_task(tiny_root, "0/turn_on/tv", "kitchen")
        execute_commands(env, "walk kitchentable", "grab apple", "grab plate", "walk fridge")
        assert is_rejected(env, "open fridge")
        execute_commands(env, "put plate fridge", "open fridge", "walk microwave", "switchon microwave")
        assert is_rejected(env, "open microwave")

    @pytest.mark.parametrize("command", ["", "walk", "fly kitchen", "walk kitchen now", "put apple", "é\n("])
    def test_invalid_command_has_no_effect(self, tiny_root, command):
        env, observation, info = reset_to_task(tiny_root, "0/turn_on/tv", "kitchen")
        assert env.step(command) == (f"Nothing happens.\n{observation}", 0.0, False, False, info)

    def test_graph_accepts_character_and_duplicate_rooms(self, tmp_path):
        graph = build_tiny_graph()
        graph["nodes"][ROOMS.index("livingroom")]["class_name"] = "bedroom"
        graph["nodes"].append({"id": 99, "class_name": "character", "properties": [], "states": []})
        graph["edges"].append({"from_id": 99, "relation_type": "INSIDE", "to_id": 1})
        (tmp_path / "flat.json").write_text(json.dumps(graph))
        env, observation, info = reset_to_task(tmp_path / "flat.json", "flat/turn_on/tv", "kitchen")
        assert "walk character" not in info["admissible_commands"]
        assert "Rooms: bathroom bedroom bedroom2 kitchen." in env.transcript(observation).opening
        assert "(bed, inside, bedroom2)" in execute_commands(env, "walk bedroom2")[0]


@requires_executor
@pytest.mark.parametrize("expert_probability", [1.0, 0.2])
def test_engines_agree(scenes, expert_probability):
    fast, reference = (VirtualHomeEnv(scenes, "unseen_tasks", engine=engine) for engine in ("fast", "stock"))
    rng = random.Random(0)
    executed_verbs = set()
    rejected_count = 0
    for seed in range(25):
        observation, info = fast.reset(seed=seed)
        assert reference.reset(seed=seed) == (observation, info)
        for _ in range(50):
            if rng.random() < expert_probability:
                command = fast.expert_action()
            else:
                command = (
                    sample_admissible_command(info, rng)
                    if rng.random() < 0.7
                    else sample_arbitrary_command(observation, rng)
                )
            admissible = command in info["admissible_commands"]
            result = fast.step(command)
            observation, _, won, _, info = result
            assert reference.step(command) == result
            assert observation.startswith("Nothing happens") != admissible
            if admissible:
                executed_verbs.add(command.split()[0])
            else:
                rejected_count += 1
            if won:
                break
    assert executed_verbs == VERBS
    assert (rejected_count > 0) == (expert_probability < 1)


class TestSplits:
    def test_training_split_excludes_unseen_scenes_and_tasks(self, scenes):
        pairs = {split: list_task_ids(VirtualHomeEnv(scenes, split)) for split in SPLITS}
        assert all(len(set(ids)) == len(ids) for ids in pairs.values())
        houses = {split: {id_.partition("/")[0] for id_ in ids} for split, ids in pairs.items()}
        tasks = {split: {id_.partition("/")[2] for id_ in ids} for split, ids in pairs.items()}
        assert set(pairs["seen"]) == set(pairs["train"])
        assert houses["validation"] == houses["train"]
        assert houses["train"].isdisjoint(houses["unseen_scenes"] | houses["unseen_tasks"])
        assert tasks["unseen_tasks"].isdisjoint(tasks["train"] | tasks["unseen_scenes"])
        assert tasks["validation"].isdisjoint(tasks["train"] | tasks["unseen_scenes"] | tasks["unseen_tasks"])

    @requires_data
    def test_splits_have_expected_sizes(self):
        assert [VirtualHomeEnv(split=split).task_count for split in SPLITS] == [67, 568, 67, 170, 543]

    def test_seen_and_train_sample_different_start_rooms(self, tiny_root):
        train = VirtualHomeEnv(tiny_root, "train")
        seen = VirtualHomeEnv(tiny_root, "seen")
        assert any(train.reset(seed=seed)[0] != seen.reset(seed=seed)[0] for seed in range(10))

    def test_splits_exclude_completed_and_unsolvable_tasks(self, tiny_root):
        assert "1/place_in/book/bookshelf" not in list_task_ids(VirtualHomeEnv(tiny_root))
        assert "2/put_on/ring/bed" not in list_task_ids(VirtualHomeEnv(tiny_root, "unseen_tasks"))

    @pytest.mark.parametrize(
        ("houses", "expected"), [(1, {"1"}), ("1", {"1"}), ([0], {"0"}), ("0, 1", {"0", "1"})]
    )
    def test_houses_and_tasks_filter_pairs(self, tiny_root, houses, expected):
        ids = list_task_ids(VirtualHomeEnv(tiny_root, houses=houses, tasks="open,turn_on"))
        assert {id_.split("/")[0] for id_ in ids} == expected
        assert {id_.split("/")[1] for id_ in ids} == {"open", "turn_on"}

    @pytest.mark.parametrize("split", SPLITS)
    @pytest.mark.parametrize(("path", "houses"), [("scenes", {"0", "1", "2"}), ("scenes/2.json", {"2"})])
    def test_tasks_are_generated_when_task_list_is_absent(self, tiny_root, path, houses, split):
        ids = list_task_ids(VirtualHomeEnv(tiny_root / path, split))
        assert {id_.split("/")[0] for id_ in ids} == houses
        assert {id_.split("/")[1] for id_ in ids} == {"turn_on", "open", "put_on", "place_in"}

    def test_scenes_defaults_to_environment_variable(self, tiny_root, monkeypatch):
        monkeypatch.setenv("VIRTUALHOME_DATA", str(tiny_root))
        assert list_task_ids(VirtualHomeEnv()) == list_task_ids(VirtualHomeEnv(tiny_root))


class TestExpert:
    @pytest.mark.parametrize("split", SPLITS)
    def test_expert_wins_every_task(self, scenes, split):
        env = VirtualHomeEnv(scenes, split)
        for seed in range(env.task_count):
            _, info = env.reset(seed=seed)
            assert not info["won"]
            assert run_expert(env), info["task_id"]

    def test_expert_wins_generated_tasks(self, tiny_root):
        env = VirtualHomeEnv(tiny_root / "scenes")
        for seed in range(env.task_count):
            _, info = env.reset(seed=seed)
            assert run_expert(env), info["task_id"]

    def test_expert_wins_after_random_actions(self, scenes):
        env = VirtualHomeEnv(scenes)
        rng = random.Random(0)
        for seed in range(150):
            observation, info = env.reset(seed=seed)
            for _ in range(15):
                assert env.expert_action() == env.expert_action()
                assert env.expert_action() in info["admissible_commands"]
                command = (
                    sample_admissible_command(info, rng)
                    if rng.random() < 0.8
                    else sample_arbitrary_command(observation, rng)
                )
                # No action switches an object off, so `switchon` can make a task unsolvable.
                if not command.startswith("switchon"):
                    observation, _, _, _, info = env.step(command)
            assert run_expert(env), info["task_id"]


class TestTranscript:
    def test_transcript_retains_mentioned_objects(self, tiny_root):
        env, observation, _ = reset_to_task(tiny_root, "1/place_in/apple/fridge", "bathroom")
        assert record_expert_transcript(env, observation) == [
            "Place apple in fridge. bathroom:",
            "walk bedroom | apple",
            "walk apple |",
            "grab apple |",
            "walk kitchen | fridge",
            "walk fridge | fridge closed",
            "open fridge |",
            "putin apple fridge |",
        ]

    def test_transcript_lists_containers_after_all_rooms_are_visited(self, tiny_root):
        env, observation, _ = reset_to_task(tiny_root, "0/put_on/milk/bed", "kitchen")
        assert record_expert_transcript(env, observation) == [
            "Put milk on bed. kitchen:",
            "walk livingroom |",
            "walk bathroom |",
            "walk bedroom | bed",
            "walk kitchen | closed: fridge microwave",
            "walk fridge |",
            "open fridge | milk",
            "walk milk |",
            "grab milk |",
            "walk bed |",
            "put milk bed |",
        ]

    def test_transcript_marks_failures_and_dropped_objects(self, tiny_root):
        env, observation, _ = reset_to_task(tiny_root, "0/put_on/apple/sofa", "kitchen")
        transcript = env.transcript(observation)
        assert transcript.record("grab apple", env.step("grab apple")[0]) == "fail"
        assert transcript.shows("walk bedroom")
        assert not transcript.shows("walk fridge")
        assert not transcript.shows("put apple kitchentable")

    @pytest.mark.parametrize("text", ["", " ", "walk", "walk (a, b", "Task: \nRooms:", "é\t\n"])
    def test_transcript_accepts_arbitrary_text(self, text):
        transcript = VirtualHomeEnv.transcript(text)
        assert transcript.expand(transcript.shorten(text)) == text
        assert transcript.record(text, text) == ""
        assert isinstance(transcript.shows(text), bool)
        assert all(transcript.objects(text))

    def test_objects_returns_one_state_per_class(self, tiny_root):
        env, *_ = reset_to_task(tiny_root, "0/turn_on/tv", "kitchen")
        observation, _ = execute_commands(env, "walk apple", "grab apple")
        assert env.transcript.instruction(observation) == "Turn on tv"
        assert env.transcript.objects(observation) == [
            "cupcake on plate",
            "fridge inside kitchen closed",
            "kitchentable inside kitchen",
            "microwave inside kitchen closed off",
            "plate on kitchentable",
            "apple held",
        ]


class TestErrors:
    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"split": "test"}, "unknown split 'test': choose from train, validation"),
            ({"engine": "unity"}, "unknown engine 'unity': choose from fast, stock"),
            ({"houses": 2}, "unknown train house '2': choose from 0, 1"),
            ({"houses": []}, "no train house is selected: choose from 0, 1"),
            ({"tasks": "cook"}, "unknown task type 'cook': choose from turn_on, open"),
        ],
    )
    def test_error_lists_choices_when_argument_is_invalid(self, tiny_root, arguments, message):
        with pytest.raises(ValueError, match=message):
            VirtualHomeEnv(tiny_root, **arguments)

    def test_error_names_fetch_command_when_data_is_missing(self, tmp_path, monkeypatch):
        monkeypatch.delenv("VIRTUALHOME_DATA", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        with pytest.raises(FileNotFoundError, match="wormi fetch virtualhome"):
            VirtualHomeEnv()
        with pytest.raises(ValueError, match="holds no scene graphs"):
            VirtualHomeEnv(tmp_path)

    @pytest.mark.parametrize("content", ["{", "[]", "{}", '{"nodes": [], "edges": [], "tasks": [1]}'])
    @pytest.mark.parametrize("name", ["scenes/1.json", "tasks.json"])
    def test_error_names_file_when_content_is_invalid(self, tiny_root, name, content):
        (tiny_root / name).write_text(content)
        with pytest.raises(ValueError, match=re.escape(str(tiny_root / name))):
            VirtualHomeEnv(tiny_root)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"unseen_scenes": [1]}, "scene 1 is both seen and unseen"),
            ({"seen_scenes": [0, 7]}, "scenes that have no graph: 7"),
            ({"tasks": []}, "no solvable task"),
            ({"tasks": [{"instruction": "Cook"}]}, "'Cook' has none of the forms"),
            ({"tasks": [{"instruction": "Open box", "goal": []}]}, "the goal of 'Open box' must be"),
        ],
    )
    def test_error_names_cause_when_task_list_is_invalid(self, tiny_root, change, message):
        path = tiny_root / "tasks.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with pytest.raises(ValueError, match=message):
            VirtualHomeEnv(tiny_root)

    def test_error_names_install_command_when_executor_is_missing(self):
        script = (
            "import sys; sys.modules['virtualhome'] = None\n"
            "from wormi_envs.virtualhome import VirtualHomeEnv; VirtualHomeEnv(engine='stock')"
        )
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
        assert re.search("ModuleNotFoundError.*pip install --no-deps virtualhome==2.3.0", result.stderr)
