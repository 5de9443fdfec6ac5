"""The game engine, a per-process singleton that runs one race at a time."""

import atexit
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from wormi_envs.assets.directories import get_default_directory
from wormi_envs.assets.supertuxkart import has_tracks

GRAPHICS = ("ld", "sd", "hd")
CRASHING_TRACKS = ("mines",)
"""The fading billboards of `mines` request a camera that the engine doesn't have."""
_INSTALL_COMMAND = "apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"
_PROBE_SCRIPT = (
    "import sys; from wormi_envs.supertuxkart.engine import _initialize_engine; "
    "_initialize_engine(sys.argv[1], int(sys.argv[2]))"
)
_HEADLESS_VARIABLES = {
    "SDL_VIDEODRIVER": "offscreen",
    "LP_NUM_THREADS": "0",
    # With software rendering, anisotropic filtering makes the game 20 times slower.
    "MESA_EXTENSION_OVERRIDE": "-GL_EXT_texture_filter_anisotropic -GL_ARB_texture_filter_anisotropic",
}


class Engine:
    """The initialized `pystk2` module, its current race, and the environment that owns the race."""

    def __init__(self, graphics: str, size: int) -> None:
        _probe_engine(graphics, size)
        self.stk = _initialize_engine(graphics, size)
        self.render_settings = (graphics, size)
        all_tracks = self.stk.list_tracks(self.stk.RaceConfig.RaceMode.NORMAL_RACE)
        self.tracks: list[str] = [track for track in all_tracks if track not in CRASHING_TRACKS]
        self.race: Any = None
        self.owner: object = None
        atexit.register(self._stop_race)

    def start_race(self, track: str, owner: object) -> None:
        """Start a race on `track` for `owner`, ending the current race regardless of its owner."""
        self.owner = owner
        if self.race and self.race.config.track == track:
            self.race.restart()
            return
        self._stop_race()
        config = self.stk.RaceConfig(track=track, num_kart=1, laps=1, overlay=False)
        config.players[0].kart = "tux"
        with _suppress_stdout():
            self.race = self.stk.Race(config)
            self.race.start()

    def _stop_race(self) -> None:
        if self.race:
            self.race.stop()
        self.race = None


_engines: list[Engine] = []


def get_engine(graphics: str, size: int) -> Engine:
    """Return the engine of this process, creating it with `graphics` and frame `size` on the first call."""
    if graphics not in GRAPHICS:
        raise ValueError(f"graphics must be one of {', '.join(GRAPHICS)}, got {graphics!r}")
    if not _engines:
        _engines.append(Engine(graphics, size))
    if _engines[0].render_settings != (graphics, size):
        raise ValueError(
            f"the engine started with graphics and size {_engines[0].render_settings}, "
            f"got {(graphics, size)}: use another process"
        )
    return _engines[0]


def _probe_engine(graphics: str, size: int) -> None:
    """Initialize the engine in a subprocess first, because it aborts its process on any error."""
    _import_pystk()
    data_directory = get_default_directory("supertuxkart")
    if not has_tracks(data_directory):
        raise OSError(
            f"{data_directory} lacks SuperTuxKart 1.5's data directory: "
            "run `wormi fetch supertuxkart`, or set SUPERTUXKART_DATADIR"
        )
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE_SCRIPT, graphics, str(size)],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode:
        last_error_line = "".join(probe.stderr.strip().splitlines()[-1:])
        raise OSError(
            f"SuperTuxKart didn't start ({last_error_line or f'status {probe.returncode}'}). "
            f"It needs OpenGL, `{_INSTALL_COMMAND}`, and complete data in {data_directory}"
        )


@cache
def _import_pystk() -> Any:
    try:
        import pystk2
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'wormi-ray[supertuxkart]'") from error
    return pystk2


def _initialize_engine(graphics: str, size: int) -> Any:
    stk = _import_pystk()
    stk.set_log_level(stk.LogLevel.fatal)
    config = getattr(stk.GraphicsConfig, graphics)()
    config.screen_width = size
    config.screen_height = size
    config.display = False
    state_directory = tempfile.TemporaryDirectory(prefix="wormi-stk-", ignore_cleanup_errors=True)
    atexit.register(state_directory.cleanup)
    # Redirect these, or the engine writes to the settings and scores of the user's own installation.
    xdg_variables = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME"), state_directory.name)
    data_variables = {"SUPERTUXKART_DATADIR": str(get_default_directory("supertuxkart"))}
    with patch.dict(os.environ, _HEADLESS_VARIABLES | xdg_variables | data_variables), _suppress_stdout():
        stk.init(config)
    return stk


@contextmanager
def _suppress_stdout() -> Iterator[None]:
    """Redirect file descriptor 1, on which the engine prints a banner, to the null device."""
    saved_stdout = os.dup(1)
    with open(os.devnull, "w") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
