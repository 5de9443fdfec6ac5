"""The generated reference of settings, docs/settings.md."""

import runpy
from pathlib import Path

GENERATOR_PATH = Path(__file__).parents[2] / "docs" / "generate_settings.py"


def test_settings_reference_describes_every_current_key():
    generator = runpy.run_path(str(GENERATOR_PATH))
    settings = [row for rows in generator["list_settings_by_heading"]().values() for row in rows]
    undocumented_keys = [setting.key for setting in settings if not setting.description]
    assert not undocumented_keys, f"add an attribute docstring to the fields of {undocumented_keys}"
    assert generator["PAGE_PATH"].read_text(encoding="utf-8") == generator["render_page"](), (
        "docs/settings.md is outdated: run `python docs/generate_settings.py`"
    )
