"""`AuthMiddleware` without a token. Remote clients are simulated with ASGI scopes, and no socket opens."""

import asyncio

import pytest
from fastapi import Response

from wormi_ray.serving.auth import AuthMiddleware


@pytest.mark.parametrize(
    ("method", "client", "host", "status"),
    [
        ("POST", "127.0.0.1", "127.0.0.1:8000", 200),
        ("GET", "::1", "[::1]:8000", 200),
        ("GET", "::ffff:127.0.0.1", "localhost", 200),
        ("GET", "192.0.2.7", "localhost", 403),
        ("POST", "127.0.0.1", "rebound.example:8000", 403),
        ("PUT", "127.0.0.1", "localhost", 403),
        ("DELETE", "127.0.0.1", "localhost", 403),
    ],
)
def test_auth_middleware_allows_only_loopback_reads_without_token(method, client, host, status):
    scope = {"type": "http", "method": method, "path": "/v1/agents", "client": (client, 1)}
    messages = []

    async def send(message):
        messages.append(message)

    asyncio.run(AuthMiddleware(Response(), None)(scope | {"headers": [(b"host", host.encode())]}, None, send))
    assert messages[0]["status"] == status
