"""VirtualHome's scene graphs, resources and task list."""

import ast
import json
from pathlib import Path

from wormi_envs import pins
from wormi_envs.assets.download import Download, ProgressCallback, download_files

SEEN_SCENE_COUNT = 6  # The source lists 10 seen scenes; the WorMI paper has 6.


def has_scenes(directory: Path) -> bool:
    """Return whether `directory` has every pinned file."""
    return all((directory / download.path).is_file() for download in list_downloads())


def download_scenes(directory: Path, progress: ProgressCallback | None) -> None:
    """Download every pinned file into `directory`."""
    download_files(list_downloads(), directory, progress)


def list_downloads() -> list[Download]:
    """List the task file, the resources and the scene graphs."""
    return [
        Download(pins.TASKS_URL, "tasks.json", pins.TASKS_DIGEST, _convert_task_module),
        *(
            Download(f"{pins.RESOURCES_URL}/{name}", f"resources/{name}", sha256)
            for name, sha256 in pins.RESOURCE_DIGESTS.items()
        ),
        *(
            Download(f"{pins.SCENES_URL}/{number}_m_graph.json", f"scenes/{number}.json", sha256)
            for number, sha256 in pins.SCENE_DIGESTS.items()
        ),
    ]


def _convert_task_module(source: bytes) -> bytes:
    """Convert the Python module that lists the tasks to `tasks.json`, without executing it."""
    assignments = {
        node.target.id: node.value
        for node in ast.parse(source).body
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value
    }
    goals = ast.literal_eval(assignments["TASKS_SET"])
    seen_tasks = ast.literal_eval(assignments["SEEN_TASKS"])
    seen_scenes = ast.literal_eval(assignments["SEEN_DOMAIN_TMOW"])
    unseen_scenes = ast.literal_eval(assignments["UNSEEN_DOMAIN_TMOW"])
    task_list = {
        "tasks": [
            {"instruction": instruction, "goal": goal, "seen": index in seen_tasks}
            for index, (instruction, goal) in enumerate(goals.items())
        ],
        "seen_scenes": seen_scenes[:SEEN_SCENE_COUNT],
        "unseen_scenes": seen_scenes[SEEN_SCENE_COUNT:] + unseen_scenes,
    }
    return json.dumps(task_list, indent=1).encode()
