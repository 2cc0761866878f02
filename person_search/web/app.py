"""The FastAPI routes, and `serve`."""

import html
import ipaddress
import json
import secrets
import socket
import webbrowser
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles

from person_search import __version__
from person_search.api.loading import load
from person_search.api.model import Model
from person_search.config.options import HOST, PORT
from person_search.errors import InputError, check_types
from person_search.media.image import encode_jpeg
from person_search.retrieval.index import Index
from person_search.utils.logging import console
from person_search.web.middleware import LOOPBACK_HOSTS, SecurityMiddleware
from person_search.web.service import SearchQuery, SearchService

SourceId = Annotated[int, Query(ge=0, lt=2**63)]
MEDIA_TYPES = {"html": "text/html", "json": "application/json", "csv": "text/csv"}


class AsciiJSONResponse(JSONResponse):
    """JSON with non-ASCII characters escaped, because file names need not be valid Unicode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def create_app(service: SearchService, token: str, *, is_loopback: bool = True) -> FastAPI:
    """Return the application. See `SecurityMiddleware` for `token` and `is_loopback`."""
    app = FastAPI(
        title="person_search",
        version=__version__,
        docs_url=None,  # both documentation pages load scripts from other sites
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.middleware("http")(SecurityMiddleware(token, is_loopback))

    @app.exception_handler(InputError)
    def handle_input_error(_: Request, error: InputError) -> Response:
        return PlainTextResponse(str(error).encode(errors="replace"), 400)

    @app.get("/api/sources")
    def list_sources() -> Response:
        """The id, path and last time of each indexed file."""
        return AsciiJSONResponse(service.list_sources())

    @app.get("/api/problems")
    def list_problems() -> Response:
        """The files that are not in the index in full, and so are not searched in full."""
        return AsciiJSONResponse(service.list_problems())

    @app.get("/api/frame")
    def get_frame(source: SourceId, time: float | None = None) -> Response:
        """The people in the last indexed frame at or before `time`."""
        return AsciiJSONResponse(service.get_frame(source, time))

    @app.get("/api/picture")
    def get_image(
        source: SourceId = 0, time: float | None = None, upload: str | None = None
    ) -> Response:
        """A frame or an upload, as a JPEG."""
        pixels = service.read_image(source, time, upload)
        return Response(encode_jpeg(pixels), media_type="image/jpeg")

    @app.post("/api/upload")
    async def upload_image(request: Request) -> Response:
        """Keep the image in the request's body, and return its id and its people."""
        return AsciiJSONResponse(await run_in_threadpool(service.add_upload, await request.body()))

    @app.post("/api/search")
    def search_index(query: SearchQuery) -> Response:
        """The best matches, with thumbnails."""
        return AsciiJSONResponse(service.list_matches(query))

    @app.post("/api/export/{kind}")
    def export_report(kind: Literal["html", "json", "csv"], query: SearchQuery) -> Response:
        """A report of the best matches."""
        return Response(service.search(query).report(kind), media_type=MEDIA_TYPES[kind])

    app.mount("/", StaticFiles(packages=[("person_search.web", "static")], html=True))
    return app


@check_types
def serve(
    index: str | Path,
    model: Model | None = None,
    *,
    host: str = HOST,
    port: int = PORT,
    browser: bool = True,
) -> None:
    """Serve an index's page until interrupted. Every request needs the token in the printed URL.

    Args:
        index: The index's directory.
        model: The default is the index's own model.
        host: The address to listen on.
        port: The port to listen on. 0 selects a free one.
        browser: Whether to open the page, if `host` is a loopback address.
    """
    with Index(index) as opened, _listen(host, port) as listener, ExitStack() as stack:
        token, is_loopback = secrets.token_urlsafe(24), host in LOOPBACK_HOSTS
        service = SearchService(opened, model or load(index))
        app = create_app(service, token, is_loopback=is_loopback)
        url = f"http://{_format_authority(host, listener)}/?token={token}"
        console.print(f"Serving {index} at {url}")
        if browser and is_loopback:
            _open_browser(url, Path(stack.enter_context(TemporaryDirectory())))
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on `host={host}` and `port={port}`: {error}. Choose another."
        ) from error


def _format_authority(host: str, listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    if ipaddress.ip_address(address).is_unspecified:
        host = socket.gethostname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _open_browser(url: str, private_directory: Path) -> None:
    """Open `url` through a redirect file, since other users can read a browser's arguments."""
    path = private_directory / "person-search.html"
    path.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">')
    Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()
