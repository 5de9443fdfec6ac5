"""Access control: a bearer token if one is configured, and otherwise read-only access from loopback."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def hash_token(token: str) -> bytes:
    """Return the SHA-256 of `token`. Replicas get only this, so Ray's dashboard and logs hold no token."""
    return hashlib.sha256(token.encode()).digest()


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host or "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"


class AuthMiddleware:
    """ASGI middleware that rejects an unauthorized request before its body is read."""

    def __init__(self, app: ASGIApp, token_hash: bytes | None) -> None:
        self._app = app
        self._token_hash = token_hash

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (error_response or self._app)(scope, receive, send)

    def _check_request(self, request: Request) -> JSONResponse | None:
        """Return the error response for `request`, or None if it is authorized."""
        if self._token_hash:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_authenticated = scheme.lower() == "bearer" and hmac.compare_digest(
                hash_token(token.strip()), self._token_hash
            )
            if is_authenticated or "/v1/" not in request.scope["path"]:
                return None
            detail = "authorization: send the server's WORMI_TOKEN as a bearer token"
            return JSONResponse({"detail": detail}, 401, {"www-authenticate": "Bearer"})
        # Check the Host header too, to prevent DNS rebinding by a page on another site.
        if not (request.client and is_loopback(request.client.host) and is_loopback(request.url.hostname)):
            return JSONResponse({"detail": "host: without WORMI_TOKEN, only loopback is served"}, 403)
        if request.method in ("PUT", "DELETE"):
            return JSONResponse({"detail": "changing the library requires WORMI_TOKEN on the server"}, 403)
        return None
