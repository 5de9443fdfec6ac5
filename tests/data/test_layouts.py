"""The same two text episodes, in the layouts that agent logs are published in."""

import bz2
import gzip
import json
import lzma
from compression import zstd

import numpy as np
import pandas as pd
import pytest

from wormi_ray.data.formats import text_files

TASKS = ["Feed the goat.", "Feed the mule."]


def build_steps(animal):
    return [
        {"observation": "A yard.", "action": "take hay", "reward": 0.0},
        {"observation": "You hold the hay.", "action": f"go to {animal}", "reward": 0.0},
        {"observation": f"The {animal} waits.", "action": f"feed {animal}", "reward": 1.0},
    ]


EPISODES = [{"instruction": task, "steps": build_steps(task[9:-1])} for task in TASKS]
STEPS = pd.DataFrame(
    {"episode": index, "instruction": episode["instruction"]} | step
    for index, episode in enumerate(EPISODES)
    for step in episode["steps"]
)
ROWS = STEPS.to_dict("records")
PARALLEL = [
    {"goal": task} | {f"{name}s": list(group[name]) for name in ("observation", "action", "reward")}
    for task, group in STEPS.groupby("instruction")
]


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def assert_expected_steps(rows, has_rewards=True):
    assert (rows.episode.nunique(), list(rows.step)) == (2, [0, 1, 2] * 2)
    assert list(rows.observation) == [
        f"{row.instruction}\n{row.observation}" if row.Index % 3 == 0 else row.observation
        for row in STEPS.itertuples()
    ]
    assert list(rows.action) == list(STEPS.action)
    assert list(rows.reward) == list(STEPS.reward) if has_rewards else rows.reward.isna().all()


LAYOUTS = {
    "episode-per-line.jsonl": format_json_lines(EPISODES),
    "parallel-lists.jsonl": format_json_lines(PARALLEL),
    "parallel-lists.csv": pd.DataFrame(PARALLEL).to_csv(index=False),
    "steps-in-a-cell.csv": pd.DataFrame(EPISODES).to_csv(index=False),
    "array-of-episodes.json": json.dumps(EPISODES, indent=2),
    "array-of-steps.json": json.dumps(ROWS),
    "array-of-arrays.json": json.dumps(
        [[{**row, "episode": None} for row in ROWS[i : i + 3]] for i in (0, 3)]
    ),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": format_json_lines(ROWS),
    "keyed-by-id.json": json.dumps({"goat": EPISODES[0], "mule": EPISODES[1]}),
    "keyed-by-number.json": json.dumps(dict(enumerate(PARALLEL))),
    "wrapped-episodes.json": json.dumps({"score": 0.3, "run": {"episodes": EPISODES}}),
    "wrapped-steps.json": json.dumps(
        {"version": 2, "data": STEPS.drop(columns="episode").to_dict("records")}
    ),
    "steps-keyed-by-number.jsonl": format_json_lines(
        e | {"steps": dict(enumerate(e["steps"]))} for e in EPISODES
    ),
    "pandas-columns.json": STEPS.to_json(),
    "pandas-index.json": STEPS.to_json(orient="index"),
    "pandas-split.json": STEPS.to_json(orient="split"),
    "pandas-table.json": STEPS.to_json(orient="table"),
    "columns.json": json.dumps(STEPS.to_dict("list")),
    "nested-objects.jsonl": format_json_lines(
        {
            "meta": {"episode_id": row["episode"], "task": row["instruction"]},
            "observation": {"text": row["observation"]},
            "action": {"command": row["action"]},
            "next": {"reward": row["reward"]},
        }
        for row in ROWS
    ),
    "batch-of-one.jsonl": format_json_lines({name: [cell] for name, cell in row.items()} for row in ROWS),
    "batch-of-one.csv": STEPS.map(lambda cell: [cell]).to_csv(index=False),
    "fallback-aliases.csv": STEPS.set_axis(["episode_index", "task", "state", "command", "rew"], axis=1)
    .assign(step_id=[0, 1, 2] * 2)[::-1]
    .sort_values("episode_index", kind="stable")
    .to_csv(index=False),
    "steps.parquet": STEPS.to_parquet(),
    "episodes.parquet": pd.DataFrame(EPISODES).to_parquet(),
    "steps.csv.gz": gzip.compress(STEPS.to_csv().encode()),
    "steps.jsonl.bz2": bz2.compress(format_json_lines(ROWS).encode()),
    "steps.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "steps.tsv.zst": zstd.compress(STEPS.to_csv(sep="\t").encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_import_gives_the_same_steps_in_any_layout(import_episodes, tmp_path, name):
    assert_expected_steps(import_episodes(write_file(tmp_path, name, LAYOUTS[name])))
    assert "1: 'You hold the hay.' -> 'go to goat', reward 0" in import_episodes.stderr


def test_import_skips_config_files_beside_episode_files(import_episodes, tmp_path):
    (directory := tmp_path / "logs").mkdir()
    for index, episode in enumerate(EPISODES):
        write_file(directory, f"game{index}.json", json.dumps(episode))
    write_file(directory, "config.json", '{"seed": 1}')
    assert_expected_steps(import_episodes(directory))
    assert "config.json" in import_episodes.stderr


def build_chat(episode, template="Thought: go on.\nAction: {}", label="Observation: ", opening=()):
    turns = [*opening]
    for index, step in enumerate(episode["steps"]):
        prefix = label if index else f"{episode['instruction']}\n"
        turns += [("user", prefix + step["observation"]), ("assistant", template.format(step["action"]))]
    return turns


def format_messages(turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def format_parts(turns):
    return {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]}


def format_sharegpt(turns):
    names = {"user": "human", "assistant": "gpt"}
    return {
        "conversations": [
            {
                "from": names[role],
                "value": text,
                "loss": index >= len(turns) - 6 if role == "assistant" else None,
            }
            for index, (role, text) in enumerate(turns)
        ]
    }


def format_transcript(turns):
    return {"traj": "\n".join(text for _, text in turns)}


RULES = [("user", "Answer in this format:\nAction: your action"), ("assistant", "OK. I'll try.")]
EXAMPLE = [("user", "An example. A pond."), ("assistant", "ACTION: swim"), ("user", "You swim.")]


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (format_messages, {}),
        (format_messages, {"opening": [("system", "You are a farmer.")], "template": "{}", "label": ""}),
        (format_messages, {"opening": RULES, "template": "Thought: the action is clear. Action: {}"}),
        (format_messages, {"template": "**Action:** `{}`"}),
        (format_messages, {"template": "<think>Action: wait?</think>\n<action>{}</action>"}),
        (format_parts, {}),
        (format_sharegpt, {"opening": RULES, "template": "Thought:\nGo on.\n\nAction:\n{}"}),
        (format_sharegpt, {"opening": [*RULES, *EXAMPLE, ("assistant", "ACTION: dive")], "label": ""}),
        (format_transcript, {"template": "Thought 1: go on.\nAction 1: {}", "label": "Observation 1: "}),
    ],
)
def test_import_pairs_the_turns_of_a_chat(import_episodes, tmp_path, convert, options):
    chats = format_json_lines(convert(build_chat(episode, **options)) for episode in EPISODES)
    rows = import_episodes(write_file(tmp_path, "chats.jsonl", chats))
    assert_expected_steps(rows, has_rewards=False)
    assert rows[["won", "terminated", "truncated"]].isna().all(axis=None)


def test_import_keeps_outcome_when_turns_lack_a_command(import_episodes, tmp_path):
    records = []
    for episode, score in zip(EPISODES, (1, 0), strict=True):
        turns = build_chat(episode)
        turns[3:3] = [("assistant", "THOUGHT: where is it?"), ("user", "Nothing happens.")]
        turns += [("user", "Observation: It eats."), ("assistant", "Task complete")]
        records.append(format_messages(turns) | {"score": score, "meta": {"success": bool(score)}})
    rows = import_episodes(write_file(tmp_path, "chats.json", json.dumps(records)))
    assert list(rows.action) == list(STEPS.action) and list(rows.reward) == [0, 0, 1, 0, 0, 0]
    assert list(rows.next_observation[:3]) == ["You hold the hay.", "The goat waits.", "It eats."]
    assert rows.won.dropna().to_dict() == {2: True, 5: False}


def test_import_keeps_the_system_prompt_when_it_states_the_task(import_episodes, tmp_path):
    chats = [
        [("system", episode["instruction"]), ("user", "A yard."), *build_chat(episode)[1:]]
        for episode in EPISODES
    ]
    assert_expected_steps(
        import_episodes(write_file(tmp_path, "a.jsonl", format_json_lines(map(format_messages, chats)))),
        False,
    )


REPLIES = [
    {"episode": index, "instruction": task, "action": action, "observation": reply}
    for index, task in enumerate(TASKS)
    for action, reply in [
        ("take hay", "Hay in hand."),
        ("open gate", "The gate creaks."),
        ("feed it", "Feed eaten."),
    ]
]


def test_import_requires_column_option_when_pairing_is_ambiguous(
    import_episodes, assert_import_rejected, tmp_path
):
    file = write_file(tmp_path, "log.jsonl", format_json_lines(REPLIES))
    assert_import_rejected(file, "--column next_observation=observation", "--column observation=observation")
    rows = import_episodes(file, "--column", "next_observation=observation")
    assert list(rows.observation[3:]) == [TASKS[1], "Hay in hand.", "The gate creaks."]
    assert list(rows.action[3:]) == ["take hay", "open gate", "feed it"]
    assert rows.next_observation[5] == "Feed eaten."
    assert import_episodes(file, "--column", "observation=observation").observation[1] == "The gate creaks."


@pytest.mark.parametrize("has_reset_row", [True, False])
def test_import_pairs_replies_when_the_first_observation_is_apart(import_episodes, tmp_path, has_reset_row):
    steps = [
        {"action": "take hay", "observation": "Taken.", "valid_actions": ["feed goat"]},
        {"action": "feed goat", "observation": "Fed.", "valid_actions": ["rest"]},
    ]
    records = (
        [{"observation": "A yard."}, *steps] if has_reset_row else [{"init_obs": "A yard.", "steps": steps}]
    )
    rows = import_episodes(write_file(tmp_path, "log.jsonl", format_json_lines(records * 2)))
    assert (list(rows.episode), list(rows.observation)) == ([0, 0, 1, 1], ["A yard.", "Taken."] * 2)
    assert list(rows.action) == ["take hay", "feed goat"] * 2
    assert list(rows.admissible_commands[1]) == ["feed goat"]


def test_import_keeps_final_observation_with_success_from_info(import_episodes, tmp_path):
    episode = {"obs": ["a", "b", "c"], "actions": ["x", "y"], "dones": [False, True]}
    episode["infos"] = [{"won": False}, {"won": True}]
    rows = import_episodes(write_file(tmp_path, "a.json", json.dumps(episode)))
    assert (list(rows.observation), rows.next_observation[1]) == (["a", "b"], "c")
    assert (rows.won.dropna().to_dict(), list(rows.terminated)) == ({1: True}, [False, True])


def test_import_reads_lists_of_one_as_an_episode_when_others_are_longer(import_episodes, tmp_path):
    episodes = [{"goal": "Do it.", "obs": list(text), "action": list(text)} for text in ("a", "b", "cd")]
    rows = import_episodes(write_file(tmp_path, "a.jsonl", format_json_lines(episodes)))
    assert list(rows.observation) == ["Do it.\na", "Do it.\nb", "Do it.\nc", "d"]


def test_import_drops_the_thoughts_of_a_react_transcript(import_episodes, tmp_path):
    text = "A yard.\nAct 1: think: hay first.\nObs 1: OK.\nAct 2: take hay\nObs 2: Taken."
    rows = import_episodes(write_file(tmp_path, "a.json", json.dumps([text])))
    assert rows[["observation", "action", "next_observation"]].to_numpy().tolist() == [
        ["A yard.", "take hay", "Taken."]
    ]


COMMANDS = ["go to goat's pen", "say hello", "look"]


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(COMMANDS),
        repr(tuple(COMMANDS)),
        repr([COMMANDS]),
        str(np.array(COMMANDS)),
        repr(np.array(COMMANDS)),
        repr(np.array(COMMANDS, object)),
        repr(list(np.array(COMMANDS))),
        *(delimiter.join(COMMANDS) for delimiter in ("|", "; ", ", ", "\n")),
    ],
)
def test_import_reads_a_list_cell_in_any_spelling(import_episodes, tmp_path, cell):
    file = write_file(tmp_path, "a.csv", STEPS.assign(admissible_commands=cell).to_csv())
    assert list(import_episodes(file).admissible_commands[0]) == COMMANDS


def test_import_ignores_fallback_alias_when_values_are_invalid(import_episodes, tmp_path):
    table = STEPS.drop(columns="instruction").assign(task="feed_animal", t=range(0, 24, 4), success="partly")
    rows = import_episodes(write_file(tmp_path, "a.csv", table.to_csv(index=False)))
    assert list(rows.observation) == list(STEPS.observation) and "success, t" in import_episodes.stderr


def test_import_keeps_quotes_when_a_tsv_file_has_no_quoting(import_episodes, tmp_path):
    rows = import_episodes(
        write_file(tmp_path, "a.tsv", 'observation\taction\n"Halt\twait\nand go" he says\tgo\n')
    )
    assert list(rows.observation) == ['"Halt', 'and go" he says']


TWO_ACTIONS = format_messages([("user", "A yard."), ("assistant", "Action: go\nAction: wait")])
INVALID_FILES = {
    "empty-row.csv": ("observation,action\na,go\nb,go\n,\nc,go\n", "line 5", "add a column episode"),
    "no-header.csv": ("cam/0.jpg, 0.0, 0.5\ncam/1.jpg, 0.1, 0.5\n", "line 1", "add a header row"),
    "ellipsis.csv": ("obs,action,admissible_commands\na,go,['a' 'b' ... 'z']\n", "line 2", "complete list"),
    "two-actions.jsonl": (format_json_lines([TWO_ACTIONS]), "line 1, messages[1]", "2 actions"),
    "prose.jsonl": (
        format_json_lines([format_messages([("user", "Hi."), ("assistant", "Hello!")])]),
        "no command",
    ),
    "pairs.jsonl": (
        format_json_lines([dict.fromkeys(("chosen", "rejected"), ROWS[:3])]),
        "--column steps=NAME",
    ),
    "uneven.json": ('{"observations": ["a", "b", "c", "d"], "actions": ["x", "y"]}', "2 actions and 4"),
    "batch.jsonl": ('{"step": 0, "observation": ["a", "b"], "action": ["x", "y"]}', "batch"),
    "cut.json": (json.dumps(EPISODES, indent=2)[:-9], "not valid JSON"),
    "cut.csv.gz": (LAYOUTS["steps.csv.gz"][:-9], "can't read"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_import_rejects_ambiguous_or_damaged_file(assert_import_rejected, tmp_path, name):
    content, *words = INVALID_FILES[name]
    assert_import_rejected(write_file(tmp_path, name, content), name, *words)


def test_import_stops_decompressing_at_the_size_limit(assert_import_rejected, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 2000)
    assert_import_rejected(
        write_file(tmp_path, "a.jsonl.gz", gzip.compress(format_json_lines(ROWS * 9).encode())), "larger than"
    )
