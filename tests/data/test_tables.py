"""Imports of text steps from CSV and JSON Lines files, including variants that editors save."""

import json
import random

import pandas as pd
import pytest

from wormi_ray.data.formats import tables, text_files

STEPS = pd.DataFrame(
    [
        ["fetch hay", "A yard; two doors.\nIt rains.", "go barn", 'A sign says "hay, here".', 0.0],
        ["fetch hay", 'A sign says "hay, here".', "take hay", "done", 1.5],
        ["принеси 魚", "принеси 魚: مرفأ", "go boat", "=1+1", 0.0],
        ["принеси 魚", "=1+1", "take 魚", "done", 1.0],
        ["принеси 魚", "принеси 魚: مرفأ", "go dock", "nothing", -0.25],
    ],
    columns=["instruction", "observation", "action", "next_observation", "reward"],
)
CLEAN_CSV = STEPS.to_csv(index=False)
CLEAN_JSON_LINES = STEPS.to_json(orient="records", lines=True, force_ascii=False)
FILE_VARIANTS = {
    "bom.csv": "\ufeff" + CLEAN_CSV,
    "crlf.csv": CLEAN_CSV.replace("\n", "\r\n"),
    "empty-rows.csv": "\n" + CLEAN_CSV.replace("done,1.5\n", "done,1.5\n\n,,,,\n") + ",,,,\n\n",
    "semicolons.csv": "sep=;\n" + STEPS.to_csv(index=False, sep=";", decimal=","),
    "tabs.TSV": STEPS.to_csv(index=False, sep="\t"),
    "title.csv": "Each action, as we logged it,,,,\nAction\n\n" + CLEAN_CSV,
    "wide-title.csv": "Log,command,Monday,room 4,run 2,draft\n" + CLEAN_CSV,
    "case.csv": STEPS.rename(columns=lambda name: f" {name.replace('_', ' ').title()}").to_csv(index=False),
    "quoted.csv": STEPS.to_csv(index=False, quoting=1),
    "index.csv": STEPS[STEPS.columns[::-1]].to_csv(),
    "joined.csv": STEPS[:2].to_csv(index=False) + STEPS[2:].to_csv(index=False),
    "clean.jsonl": CLEAN_JSON_LINES,
    "windows.jsonl": "\ufeff" + CLEAN_JSON_LINES.replace("\n", "\r\n\r\n").replace('"action"', '"Action"'),
}


def write_file(directory, name, text):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / name


def test_import_prepends_instruction_to_each_episode(import_episodes, tmp_path):
    rows = import_episodes(write_file(tmp_path, "clean.csv", CLEAN_CSV))
    assert (list(rows.episode), list(rows.step)) == ([0, 0, 1, 1, 2], [0, 1, 0, 1, 0])
    assert list(rows.observation) == ["fetch hay\n" + STEPS.observation[0], *STEPS.observation[1:]]
    for name in ("action", "next_observation", "reward"):
        assert list(rows[name]) == list(STEPS[name])


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_import_gives_same_episodes_for_any_file_variant(import_episodes, tmp_path, name):
    clean = import_episodes(write_file(tmp_path, "clean.csv", CLEAN_CSV))
    pd.testing.assert_frame_equal(import_episodes(write_file(tmp_path, name, FILE_VARIANTS[name])), clean)
    assert ("Each action, as we logged it" in import_episodes.stderr) == (name == "title.csv")


def test_import_maps_columns_by_option(import_episodes, assert_import_rejected, tmp_path):
    renamed_steps = STEPS.rename(columns={"action": "Команда", "observation": "screen"}).assign(player="a")
    file = write_file(tmp_path, "renamed.csv", renamed_steps.to_csv(index=False))
    assert_import_rejected(file, "no column action", "Команда", "--column")
    assert_import_rejected(file, "no column команды", options=["--column", "action=команды"])
    assert_import_rejected(file, "move is none of", options=["--column", "move=Команда"])
    rows = import_episodes(file, "--column", "action=команда", "--column", "observation=screen")
    assert list(rows.action) == list(STEPS.action) and "player" in import_episodes.stderr


def test_import_sorts_numbered_rows_across_files(import_episodes, tmp_path):
    commands = json.dumps(["go barn", "look"])
    numbered = STEPS.assign(episode=[10, 10, 9, 9, 2], step=[1, 2, 1, 2, 1], admissible_commands=commands)
    (directory := tmp_path / "logs").mkdir()
    for name in ("day9.csv", "day10.csv"):
        numbered.sample(frac=1, random_state=0).to_csv(directory / name, index=False)
    (directory / "._day9.csv").write_bytes(b"\0\5")
    rows = import_episodes(directory).set_index(["episode", "step"])
    assert len(rows) == 10 and list(rows.action["day10.csv/9"]) == ["go boat", "take 魚"]
    assert list(rows.admissible_commands.iloc[0]) == ["go barn", "look"]


def test_import_prepends_short_instruction_when_done_flags_end_episodes(import_episodes, tmp_path):
    (tmp_path / "logs").mkdir()
    write_file(tmp_path / "logs", "plot.png", "")
    text = "instruction,observation,action,next_observation,done\n"
    text += "eat,some meat,take,taken,0.0\neat,a room,eat,yum,1.0\n"
    rows = import_episodes(write_file(tmp_path / "logs", "a.csv", text).parent)
    assert (list(rows.episode), rows.observation[0]) == (
        [0, 0],
        "eat\nsome meat",
    ) and "plot.png" in import_episodes.stderr


HEADER = "episode,step,observation,action,reward\n"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", HEADER + '0,0,"two\nlines",go,0\n\n0,1,seen,,0\n', ["a.csv, line 5", "action is empty"]),
        ("a.csv", HEADER + "0,0,seen,go,0\n0,1,,go,0\n", ["line 3", "observation is empty"]),
        ("a.csv", HEADER + "0,0,seen,go,much\n", ["line 2", "reward is 'much'"]),
        ("a.csv", HEADER + "0,0,seen,go,nan\n", ["line 2", "finite"]),
        ("a.csv", HEADER + '0,0,seen,go,"1,250"\n', ["line 2", "1.250 or 1250"]),
        ("a.csv", HEADER + "0,0,a yard, a door,go,0\n", ["line 2", "6 cells under 5"]),
        ("a.csv", HEADER + '0,0,seen,go,0\n0,1,"cut sho', ["line 3", "quote"]),
        ("a.csv", HEADER + "0,0,seen,go,0\n0,2,seen,go,0\n", ["line 3", "step 2 comes after step 0"]),
        ("a.csv", HEADER + "0,0,seen,go,0\n,1,seen,go,0\n", ["line 3", "episode is empty"]),
        ("a.csv", HEADER + "0,0,0.png,go,0\n", ["line 2", "names an image"]),
        ("a.csv", (HEADER + "0,0,café,go,0\n").encode("cp1252"), ["line 2", "not UTF-8"]),
        ("a.csv", CLEAN_CSV.encode("utf-16"), ["line 1", "not UTF-8"]),
        ("a.csv", "observation,action,Action\na,b,c\n", ["action and Action"]),
        ("a.csv", "step,observation,action\n2,a,go\n1,b,go\n", ["line 3", "begins no episode"]),
        ("a.csv", "\ufeffepisode,observation,action\n0,a,go\n" * 2, ["line 4", "episode 0 was there before"]),
        ("a.csv", "observation,action,next_observation\na,go,b\na cup, a pan,go,\n", ["line 3", "4 cells"]),
        ("a.csv", HEADER + "0,0,seen,go,0\n0,1,seen,put cup o", ["line 3", "cut short"]),
        ("a.csv", HEADER, ["no steps"]),
        ("a.csv", "", ["no steps"]),
        ("a.jsonl", CLEAN_JSON_LINES + '{"observation": "cut', ["a.jsonl, line 6", "not one JSON object"]),
        ("a.jsonl", CLEAN_JSON_LINES + '{"observation": "a"}', ["line 6", "action is empty"]),
        ("a.jsonl", '{"observation": "a", "action": ["go"]}', ["line 1", "a command"]),
        ("a.jsonl", '{"observation": "\\ud800", "action": "go"}', ["line 1"]),
        ("a.jsonl", "[" * 100_000, ["line 1", "recursion"]),
        ("a.jsonl", "x" * 2**21, ["line 1", "longer than"]),
        ("a.xlsx", "PK", ["nothing to import", "CSV"]),
    ],
    ids=lambda value: "" if len(value) > 12 else None,
)
def test_import_rejects_invalid_row_with_its_location(assert_import_rejected, tmp_path, name, text, words):
    assert_import_rejected(write_file(tmp_path, name, text), *words)


def test_import_rejects_table_above_size_limits(assert_import_rejected, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(text_files.MAX_BYTES + 1)
    assert_import_rejected(tmp_path / "huge.csv", "larger than 1 GiB")
    monkeypatch.setattr(tables, "MAX_ROWS", 4)
    assert_import_rejected(write_file(tmp_path, "long.csv", CLEAN_CSV), "more than 4 rows")


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CLEAN_CSV), ("a.jsonl", CLEAN_JSON_LINES)], ids=["CSV", "JSON Lines"]
)
def test_import_succeeds_or_fails_in_one_line_when_table_is_corrupted(run_cli, tmp_path, name, text):
    rng = random.Random(0)
    statuses = set()
    for index in range(40):
        offset = rng.randrange(len(text))
        corrupted = (
            text[:offset]
            + rng.choice(['"', ",", "\n", "\0", "{", ";", "1e999", ""])
            + text[offset + rng.randrange(9) :]
        )
        result = run_cli("import", write_file(tmp_path, name, corrupted), "--out", tmp_path / str(index))
        if result.status == 0:
            assert (tmp_path / str(index)).exists()
        else:
            result.assert_rejected(name)
        statuses.add(result.status)
    assert statuses == {0, 2}
