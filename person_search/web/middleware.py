"""Token, origin, host and body-size checks, and security headers."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
MAX_BODY_BYTES = 32 * 2**20
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # or removed footage would remain in the browser's cache
}


@dataclass(frozen=True)
class SecurityMiddleware:
    """Rejects every request that lacks `token`, as a bearer token or in its URL.

    The page is served under `/<token>/`, so its relative URLs carry the token. A cookie would also
    be sent to other users' servers on the host's other ports.

    Attributes:
        token: The secret. `/?token=<token>` redirects to the page.
        is_loopback: Whether the server listens on a loopback address, so that any other `Host`
            header indicates DNS rebinding.
    """

    token: str
    is_loopback: bool

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = self._check_request(request) or await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        return response

    def _check_request(self, request: Request) -> Response | None:
        """Return the response that replaces the route's, or None to accept the request."""
        headers = request.headers
        if self.is_loopback and request.url.hostname not in LOOPBACK_HOSTS:
            return PlainTextResponse("Open this page as localhost.", 403)
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return PlainTextResponse("Cross-origin requests are not allowed.", 403)
        query_token = request.query_params.get("token", "")
        if request.url.path == "/" and self._is_valid(query_token):
            return RedirectResponse(f"/{self.token}/", 303)
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer_token = credentials if scheme.lower() == "bearer" else ""
        path_token, separator, route = request.scope["path"][1:].partition("/")
        if separator and self._is_valid(path_token):
            request.scope["path"] = f"/{route}"
        elif not (self._is_valid(bearer_token) or self._is_valid(query_token)):
            return PlainTextResponse(
                "Open the URL that the server printed, or send its token as a bearer token.",
                401,
                {"WWW-Authenticate": "Bearer"},
            )
        if "transfer-encoding" in headers:
            return PlainTextResponse("Expected a Content-Length header.", 411)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return PlainTextResponse(f"An upload may be at most {MAX_BODY_BYTES >> 20} MB.", 413)
        return None

    def _is_valid(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self.token.encode())
