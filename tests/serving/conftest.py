import json
import shutil
from types import SimpleNamespace

import pytest
import requests

from processes import BIN_DIRECTORY, find_free_port, get_subprocess_environment, start_process

TOKEN = "open sesame"


@pytest.fixture(scope="package")
def server(tmp_path_factory, implanting_run, search_run):
    """`wormi serve` with a token, two replicas, and a copy of one run of each method."""
    directory = tmp_path_factory.mktemp("served")
    runs = [shutil.copytree(run, directory / run.name) for run in (implanting_run, search_run)]
    command = (BIN_DIRECTORY / "wormi", "serve", *runs, "--port", find_free_port(), "--replicas", 2, "--json")
    reflex_override = "planner.reflex={actions: [0, 1], patience: 5, steps: 3}"
    command += ("--set", reflex_override, "--set", "retrieval.k=2")
    with start_process(*command, env=get_subprocess_environment(WORMI_TOKEN=TOKEN)) as process:
        server_info = json.loads(process.stdout.readline())

        def send_request(method, path, body=None, **options):
            headers = {"authorization": f"Bearer {TOKEN}"} | options.pop("headers", {})
            url = f"{server_info['url']}/v1/agents{path}"
            return requests.request(method, url, json=body, headers=headers, timeout=120, **options)

        yield SimpleNamespace(
            **server_info,
            process=process,
            directory=directory,
            send_request=send_request,
            token=TOKEN,
            reflex_override=reflex_override,
        )
