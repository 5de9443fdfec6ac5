"""Multi-line actions, task ids and outcomes, as agent logs spell them."""

import json

import pytest


def write_chat(directory, reply):
    messages = [{"role": "user", "content": "Count the files."}, {"role": "assistant", "content": reply}]
    (directory / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    return directory / "chat.jsonl"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Action: count\nAction Input: {\n "path": {\n  "a": 1\n }\n}', 'count { "path": { "a": 1 } }'),
        ("Think: list them.\nAct: bash\n\n```bash\nls | wc -l\n```", "bash ls | wc -l"),
        ('Action: {\n "name": "count"\n}\nThat is all.', '{ "name": "count" }'),
    ],
)
def test_import_reads_whole_multiline_action(import_episodes, tmp_path, reply, expected):
    assert import_episodes(write_chat(tmp_path, reply)).action[0].split() == expected.split()


def test_import_rejects_action_whose_end_is_unknown(assert_import_rejected, tmp_path):
    assert_import_rejected(write_chat(tmp_path, "Action: count(\n  path)"), "continues on later lines")


@pytest.mark.parametrize("column", ["task_id", "gamefile", "task"])
def test_import_stores_task_id(import_episodes, tmp_path, column):
    (tmp_path / "a.csv").write_text(
        f"{column},goal,observation,action\ng/1,Feed it.,yard,go\ng/2,Feed it.,yard,go\n"
    )
    rows = import_episodes(tmp_path / "a.csv")
    assert (list(rows.task), list(rows.episode)) == (["g/1", "g/2"], [0, 1])


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("status", ("Success", "failed"), [True, False]),
        ("resolved", ("true", "false"), [True, False]),
        ("status", ("running", "queued"), []),
    ],
)
def test_import_reads_outcome_words(import_episodes, tmp_path, column, values, expected):
    lines = [f"{episode},yard,go,{value}" for episode, value in enumerate(values)]
    (tmp_path / "a.csv").write_text("\n".join([f"episode,observation,action,{column}", *lines]))
    assert list(import_episodes(tmp_path / "a.csv").won.dropna()) == expected
