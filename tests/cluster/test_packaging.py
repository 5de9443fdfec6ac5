"""The extras that the repository names, and the Docker image's system packages."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = (".ci", ".github", "benchmarks", "docs", "envs", "examples", "serve_apps", "wormi_ray")
EXTRA_PATTERNS = (
    r"""(?:wormi[-_]ray|["' ]\.|/src)\[([\w,-]+)\]""",  # in a pip requirement
    r"\bthe\s+`?([\w-]+)`?\s+extra\b",  # in prose
)


def test_every_named_extra_exists():
    paths = [ROOT / name for name in ("Dockerfile", "Makefile", "README.md")]
    for directory in SOURCE_DIRECTORIES:
        paths += [path for path in (ROOT / directory).rglob("*") if path.is_file()]
    texts = [path.read_text() for path in paths if path.suffix in ("", ".md", ".py", ".yaml", ".yml")]
    named_extras = {
        extra
        for text in texts
        for pattern in EXTRA_PATTERNS
        for match in re.findall(pattern, text)
        for extra in match.split(",")
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert named_extras == set(project["optional-dependencies"])


@pytest.mark.parametrize("package", ["libglib2.0-0", "wget"], ids=["SuperTuxKart", "KubeRay"])
def test_dockerfile_installs_required_system_package(package):
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    assert package in re.search(r"apt-get install ([^&\n]*)", dockerfile)[1].split()
