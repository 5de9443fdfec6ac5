"""Fixtures that extract code from the pages of the manual."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def read_code_blocks():
    def read_page_blocks(page, language):
        return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)

    return read_page_blocks


@pytest.fixture(scope="session")
def read_commands(read_code_blocks):
    def read_page_commands(page):
        """Return each shell command as a list of words. An indented line continues the one above."""
        lines = [line for block in read_code_blocks(page, "sh") for line in re.split(r"\n(?! )| && ", block)]
        return [shlex.split(line, comments=True) for line in lines if line.strip()]

    return read_page_commands
