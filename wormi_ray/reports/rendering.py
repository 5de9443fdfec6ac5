"""The Jinja environment of all reports. It escapes every interpolated value."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters["percent"] = lambda fraction, digits=1: f"{fraction:.{digits}%}"
