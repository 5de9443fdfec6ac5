"""The client of `evaluate --url`, with proxy variables set. test_start.py covers the local Ray."""

from processes import PROXY_VARIABLES, run_recording_server
from wormi_ray.rollout.remote_agent import AgentClient


def test_agent_client_bypasses_the_proxy_when_the_server_is_on_loopback(monkeypatch):
    with (
        run_recording_server() as (proxy_url, proxy_requests),
        run_recording_server() as (server_url, server_requests),
    ):
        for name in PROXY_VARIABLES:
            monkeypatch.setenv(name, proxy_url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert AgentClient(server_url, "agent").describe_agent() == {}
    assert server_requests == ["GET /v1/agents/agent HTTP/1.1"]
    assert proxy_requests == []
