"""HTTP requests to a running `wormi serve`, compared with the same agent in this process."""

import base64
import gc
import io
import re
import shutil
import tarfile
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import requests
from PIL import Image
from ray.exceptions import ActorDiedError

import trails
import wormi_ray
from processes import find_free_port, wait_until
from wormi_ray.cluster.serve import _start_proxies
from wormi_ray.cluster.tasks import release_memory
from wormi_ray.data.image_codec import encode_png
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.serving.episode_matcher import EpisodeMatcher

TEXT_BODY = {"observations": ["farm. fetch hay"], "admissible_commands": ["go barn", "go coop", "go dock"]}
FRAME = trails.Trails("desert").reset(seed=0)[0]


def encode_image(image, image_format="png"):
    image.save(buffer := io.BytesIO(), image_format)
    return base64.b64encode(buffer.getvalue()).decode()


def create_tar(directory, **extra_files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        tar.add(directory, directory.name)
        for name, file in extra_files.items():
            tar.add(file, name)
    return buffer.getvalue()


def get_model_names(response):
    assert response.status_code == 200, response.text
    return [model["name"] if isinstance(model, dict) else model for model in response.json()["world_models"]]


def read_metrics(server):
    totals = Counter()
    for name, labels, value in re.findall(r"^(\w+)\{(.*)\} (\S+)$", requests.get(server.metrics).text, re.M):
        totals[name, *re.findall(r'\b(?:agent|world_model|le)="(.*?)"', labels)] += float(value)
    return totals


def find_replicas(server):
    replicas = []
    for child in server.process.children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in "".join(child.cmdline()):
                replicas.append(child)
    return replicas


@contextmanager
def generate_traffic(server, client_count=8, allow_truncated=False):
    """Yield a growing list of responses. `allow_truncated` ignores those interrupted by a replica's death."""
    responses = []
    ignored_errors = [requests.exceptions.ChunkedEncodingError] if allow_truncated else []
    stop_event = threading.Event()

    def run_client():
        while not stop_event.is_set():
            with suppress(*ignored_errors):
                responses.append(server.send_request("POST", "/errands/act", TEXT_BODY))

    with ThreadPoolExecutor(client_count) as pool:
        futures = [pool.submit(run_client) for _ in range(client_count)]
        try:
            wait_until(lambda: responses)
            yield responses
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def test_act_matches_in_process_agent_for_text(server, implanting_run):
    history = {
        "observations": ["port. fetch rope", "nothing", "you see rope"],
        "actions": ["go hut", "go dock"],
    }
    for body in (TEXT_BODY, TEXT_BODY | {"exclude": ["farm"]}, history, {"observations": [""]}):
        expected = wormi_ray.load(implanting_run).decide([DecisionRequest(**body)])[0]
        response = server.send_request("POST", "/errands/act", body).json()
        assert response["action"] == expected.action
        assert response["world_models"] == [
            pytest.approx(vars(model), abs=1e-5) for model in expected.world_models
        ]


@pytest.mark.parametrize(("agent", "extra_args"), [("errands", ()), ("trails", ("--env-arg", "trail=moor"))])
def test_remote_evaluation_matches_local_metrics(server, run_cli, monkeypatch, agent, extra_args):
    """The planner gets stuck on an unseen trail, so this also covers the stuck recovery's plans."""
    command = ("evaluate", server.directory / agent, "--json", *extra_args)
    run_cli(*command, "--url", server.url).assert_rejected("401", "WORMI_TOKEN")
    monkeypatch.setenv("WORMI_TOKEN", server.token)
    remote_metrics = run_cli(*command, "--url", server.url).json()
    local_metrics = run_cli(
        *command, *(("--set", server.reflex_override, "--set", "retrieval.k=2") if extra_args else ())
    ).json()
    assert remote_metrics["protocol"].pop("url") == server.url
    assert remote_metrics.pop("attention") == pytest.approx(local_metrics.pop("attention"), abs=1e-5)
    assert remote_metrics == local_metrics


def test_frame_agent_returns_plan_and_predictions(server, search_run):
    env = trails.Trails("desert")
    agent = wormi_ray.load(search_run)
    env.reset(seed=0)
    for image in (
        encode_png(FRAME),
        encode_image(Image.fromarray(FRAME).convert("RGBA")),
        encode_image(Image.fromarray(FRAME), "jpeg"),
    ):
        response = server.send_request("POST", "/trails/act", {"frames": [image] * 2, "horizon": 6}).json()
        assert response["plan"] == env.forward_actions[env.position : env.position + 6].tolist()
        assert (response["action"], response["committed"]) == (response["plan"][0], 1)
    predicted = server.send_request(
        "POST", "/trails/predict", {"frames": [encode_png(FRAME)], "actions": response["plan"]}
    ).json()
    frames = [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in predicted["frames"]]
    assert np.array_equal(frames, agent.predict([FRAME], response["plan"]).frames)


INVALID_REQUESTS = [
    ("/errands/act", {}, "observations"),
    ("/errands/act", [1], "body"),
    ("/errands/act", {"observations": "farm"}, "observations"),
    ("/errands/act", {"observations": ["\ud800"]}, "observations.0"),
    ("/errands/act", {"observations": ["a"] * 257}, "observations"),
    ("/errands/act", {"observations": ["hay " * 4000]}, "observations"),
    ("/errands/act", TEXT_BODY | {"actions": ["go barn"]}, "actions"),
    ("/errands/act", TEXT_BODY | {"exclude": ["moon"]}, "exclude"),
    ("/errands/act", TEXT_BODY | {"exclude": ["farm", "port", "mine"]}, "exclude"),
    ("/errands/act", TEXT_BODY | {"admissible": []}, "admissible"),
    ("/errands/act", {"frames": [encode_png(FRAME)]}, "observations"),
    ("/errands/predict", {"frames": [encode_png(FRAME)]}, "agent"),
    ("/errands/watch", {"split": "/etc"}, "split"),
    ("/trails/act", TEXT_BODY, "frames"),
    ("/trails/act", {"frames": [encode_png(FRAME), "/etc/passwd"]}, "frames.1"),
    ("/trails/act", {"frames": [encode_png(FRAME)[:120]]}, "frames.0"),
    ("/trails/act", {"frames": [encode_image(Image.new("L", (4000, 4000)))]}, "frames"),
    ("/trails/act", {"frames": [encode_image(Image.new("L", (1, 20_000)))]}, "frames.0"),
    (
        "/trails/predict",
        {"frames": [encode_png(FRAME)], "actions": ["a" * 5000, *[""] * 999]},
        "actions: Value error",
    ),
    ("/trails/act", {"frames": [encode_png(FRAME)] * 2, "actions": [[0] * 2**19]}, "actions: Value error"),
    ("/trails/act", {"frames": [encode_png(FRAME)], "horizon": 0}, "horizon"),
    ("/trails/act", {"frames": [encode_png(FRAME)] * 2, "actions": ["left"]}, "actions"),
    ("/trails/act", {"frames": [encode_png(FRAME)] * 3, "actions": [[1], [1, 2]]}, "actions"),
    ("/trails/predict", {"frames": [encode_png(FRAME)], "actions": [None]}, "actions"),
]


def test_invalid_requests_name_their_field_without_failing_valid_ones(server):
    calls = [
        call for path, body, _ in INVALID_REQUESTS for call in ((path, body), ("/errands/act", TEXT_BODY))
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        responses = list(pool.map(lambda call: server.send_request("POST", *call), calls))
    for (_, _, field), response in zip(INVALID_REQUESTS, responses[::2], strict=True):
        assert response.status_code == 422 and response.json()["detail"].startswith(field), (
            field,
            response.text,
        )
    assert [response.json()["action"] for response in responses[1::2]] == ["go barn"] * len(INVALID_REQUESTS)
    assert "content-type" in server.send_request("POST", "/errands/act", data="{}").json()["detail"]
    assert server.send_request("POST", "/moon/act", TEXT_BODY).status_code == 404
    oversized_response = server.send_request("POST", "/errands/act", {"observations": ["a" * 9 * 2**20]})
    assert oversized_response.status_code == 413 and "8 MiB" in oversized_response.json()["detail"]


def test_error_response_arrives_when_client_is_still_sending(server):
    for token, status in [(server.token, 413), ("wrong", 401)] * 4:
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=30)) as connection:
            connection.request(
                "POST", "/v1/agents/errands/act", bytes(2**24), {"authorization": f"Bearer {token}"}
            )
            assert (response := connection.getresponse()).status == status and response.read()


def test_token_is_required_only_for_api_routes(server):
    for path, status in {
        "/healthz": 200,
        "/": 200,
        "/docs": 200,
        "/openapi.json": 200,
        "/v1/agents": 401,
    }.items():
        assert requests.get(server.url + path).status_code == status
    assert (
        server.send_request(
            "DELETE", "/errands/world-models/farm", headers={"authorization": "Bearer x"}
        ).status_code
        == 401
    )


def test_server_listens_only_on_loopback(server):
    children = server.process.children(recursive=True)
    hosts = {
        port.laddr.ip for child in children for port in child.net_connections() if port.status == "LISTEN"
    }
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_library_update_reaches_every_replica_without_failing_requests(server, implanting_run):
    def collect_retrieved_names():
        return {
            name
            for _ in range(16)
            for name in get_model_names(server.send_request("POST", "/errands/act", TEXT_BODY))
        }

    before = collect_retrieved_names()
    farm_archive = create_tar(implanting_run / "library" / "farm")
    with generate_traffic(server) as responses:
        for _ in range(2):  # The upload is idempotent.
            assert "barn" in get_model_names(
                server.send_request("PUT", "/errands/world-models/barn", data=farm_archive)
            )
        assert collect_retrieved_names() == {"farm", "barn"}
        assert wormi_ray.load(server.directory / "errands").world_model("barn")
        assert "barn" not in get_model_names(server.send_request("DELETE", "/errands/world-models/barn"))
        assert collect_retrieved_names() == before
    assert {response.status_code for response in responses} == {200}


def test_delete_allows_fewer_than_k_world_models_but_not_zero(server, search_run):
    assert get_model_names(server.send_request("DELETE", "/trails/world-models/forest")) == ["desert"]
    assert get_model_names(server.send_request("POST", "/trails/act", {"frames": [encode_png(FRAME)]})) == [
        "desert"
    ]
    assert server.send_request("DELETE", "/trails/world-models/desert").status_code == 409
    server.send_request(
        "PUT", "/trails/world-models/forest", data=create_tar(search_run / "library/forest")
    ).raise_for_status()


def test_invalid_archive_leaves_run_unchanged(server, implanting_run, search_run, tmp_path):
    desert = Path(shutil.copytree(search_run / "library" / "desert", tmp_path / "desert"))
    (tmp_path / "link").symlink_to(tmp_path)
    zip_archive = Path(shutil.make_archive(tmp_path / "whole", "zip", desert)).read_bytes()
    archives = {
        "tar or zip": b"no archive",
        "no file of a world model": create_tar(desert, **{"../out.json": desert / "world_model.json"}),
        "link": create_tar(desert, link=tmp_path / "link"),
        "wrong kind": create_tar(implanting_run / "library" / "farm"),
    }
    (desert / "memory" / "mean.npy").write_bytes(b"cut")
    before = sorted(server.directory.rglob("*"))
    for cause, archive in (archives | {"damaged": create_tar(desert)}).items():
        response = server.send_request("PUT", "/trails/world-models/new", data=archive)
        assert (
            response.status_code == 422
            and cause in response.text
            and str(server.directory) not in response.text
        )
    assert server.send_request("PUT", "/trails/world-models/forest", data=zip_archive).status_code == 409
    assert server.send_request("PUT", "/trails/world-models/.hidden", data=zip_archive).status_code == 422
    assert server.send_request("DELETE", "/trails/world-models/new").status_code == 404
    assert [
        path for path in sorted(server.directory.rglob("*")) if path not in before and path.name != ".lock"
    ] == []


def test_run_can_be_rerun_with_uploaded_memory(server, run_cli, search_run, tmp_path):
    zip_archive = Path(
        shutil.make_archive(tmp_path / "whole", "zip", search_run / "library" / "desert")
    ).read_bytes()
    assert "dune" in get_model_names(
        server.send_request("PUT", "/trails/world-models/dune", data=zip_archive)
    )
    run_copy = shutil.copytree(server.directory / "trails", tmp_path / "copy")
    server.send_request("DELETE", "/trails/world-models/dune").raise_for_status()
    metrics = run_cli("run", run_copy / "recipe.yaml", "--set", "comparison.planners={}", "--json").json()
    assert metrics["desert"]["protocol"]["world_models"] == ["desert", "dune", "forest"]


def test_overload_returns_503_and_batches_accepted_requests(server):
    server.send_request("POST", "/errands/act", TEXT_BODY).raise_for_status()  # a batch of one
    replicas = find_replicas(server)
    for replica in replicas:
        replica.suspend()
    with ThreadPoolExecutor(400) as pool:
        try:
            futures = [
                pool.submit(server.send_request, "POST", "/errands/act", TEXT_BODY) for _ in range(400)
            ]
            wait_until(
                lambda: (
                    sum(socket.status == "ESTABLISHED" for socket in psutil.Process().net_connections())
                    >= 400
                )
            )
        finally:
            for replica in replicas:
                replica.resume()
    assert {future.result().status_code for future in futures} == {200, 503}
    wait_until(lambda: read_metrics(server)["ray_wormi_retrievals_total", "errands", "farm"] > 64)
    wait_until(lambda: read_metrics(server)["ray_wormi_decision_seconds_count", "errands"] > 64, 40)
    batch_size_metric = "ray_serve_actual_batch_size_bucket"
    wait_until(
        lambda: (
            (totals := read_metrics(server))[batch_size_metric, "+Inf"] > totals[batch_size_metric, "1.0"] > 0
        ),
        40,
    )


def test_killed_replica_causes_only_503s_and_reloads_library(server, implanting_run):
    def try_request(*request):
        """Return the response, or False on a 503: the router may not have detected every dead replica."""
        response = server.send_request(*request)
        if response.status_code != 503:
            response.raise_for_status()
        return response.ok and response

    server.send_request(
        "PUT", "/errands/world-models/barn", data=create_tar(implanting_run / "library" / "farm")
    ).raise_for_status()
    with generate_traffic(server, allow_truncated=True) as responses:
        for replica in find_replicas(server):
            replica.kill()
        wait_until(lambda: any(response.status_code == 503 for response in responses))
        assert set(get_model_names(wait_until(lambda: try_request("POST", "/errands/act", TEXT_BODY)))) == {
            "farm",
            "barn",
        }
    wait_until(lambda: try_request("DELETE", "/errands/world-models/barn"))
    assert {response.status_code for response in responses} == {200, 503}


def test_release_memory_frees_agent_when_gc_is_frozen(implanting_run):
    agent = wormi_ray.load(implanting_run)
    agent_ref = weakref.ref(agent)
    gc.freeze()
    del agent
    release_memory()
    assert agent_ref() is None


def test_episode_matcher_separates_clients_with_identical_histories():
    matcher = EpisodeMatcher(8)
    observations = list("abcd")
    actions = list("xyz")

    def match_episode(step):
        return matcher.match_episode(DecisionRequest(observations[: step + 1], actions[:step]))

    episode_ids = {match_episode(0), match_episode(0)}
    assert len(episode_ids) == 2 and {match_episode(1), match_episode(1)} == episode_ids
    advanced_id = match_episode(3)  # Simulates another replica having served step 2.
    assert {advanced_id, match_episode(2)} == episode_ids


def test_start_proxies_raises_os_error_when_proxy_dies(monkeypatch):
    monkeypatch.setattr("ray.serve.start", Mock(side_effect=ActorDiedError()))
    with pytest.raises(OSError, match="Serve exited while starting"):
        _start_proxies("127.0.0.1", find_free_port())


def test_serve_rejects_invalid_arguments_before_starting(
    run_cli, server, implanting_run, tmp_path, monkeypatch
):
    monkeypatch.delenv("WORMI_TOKEN", raising=False)
    run_cli("serve", implanting_run, "--host", "0.0.0.0").assert_rejected("WORMI_TOKEN")
    run_cli("serve", implanting_run, server.directory / "errands").assert_rejected("two are called errands")
    run_cli("serve", tmp_path).assert_rejected("not a run")
    run_cli("serve", implanting_run, "--set", "planner.k=3").assert_rejected("planner")
    run_cli("serve", implanting_run, "--port", server.url.rpartition(":")[2]).assert_rejected("in use")
    assert (
        "doesn't answer"
        in run_cli("evaluate", implanting_run, "--url", f"http://127.0.0.1:{find_free_port()}").stderr
    )
