import io
import shutil

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from synthetic_video import RED_BOX

from person_search import Index
from person_search.web.app import create_app
from person_search.web.middleware import MAX_BODY_BYTES
from person_search.web.service import SearchService

HALL_FRAME = {"source": 1, "time": 0}
ORIGIN = "http://localhost:8765"


@pytest.fixture
def service(index_directory, blocks_model):
    with Index(index_directory) as index:
        yield SearchService(index, blocks_model)


@pytest.fixture
def client(service):
    return TestClient(
        create_app(service, "secret"), ORIGIN, headers={"authorization": "Bearer secret"}
    )


def test_frame_route_snaps_to_an_indexed_time(client):
    frame = client.get("/api/frame", params={"source": 1, "time": 1.7}).json()
    assert (frame["previous"], frame["time"], frame["next"], len(frame["people"])) == (1, 1.5, 2, 2)


@pytest.mark.parametrize(
    "headers", [{"host": "other.example"}, {"origin": "http://other.example"}, {"origin": "null"}]
)
def test_cross_origin_requests_are_refused(client, headers):
    assert client.get("/api/sources", headers={"origin": ORIGIN}).status_code == 200
    assert client.get("/api/sources", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("origin", "is_loopback"), [(ORIGIN, True), ("http://host.example", False)]
)
def test_every_route_needs_the_token(service, origin, is_loopback):
    client = TestClient(create_app(service, "secret", is_loopback=is_loopback), origin)
    for path in ("/", "/api/sources", "/api/picture?source=2", "/openapi.json", "/?token=sécret"):
        assert client.get(path).status_code == 401
    assert client.get("/api/sources", headers={"authorization": "Bearer "}).status_code == 401
    page = client.get("/?token=secret")
    assert page.url == f"{origin}/secret/"
    assert "<title>Person search</title>" in page.text
    assert len(client.get("/secret/api/sources").json()) == 3
    assert "/api/search" in client.get("/secret/openapi.json").json()["paths"]
    assert not client.cookies  # a browser would send one to every port of the host
    for path in ("/", "/api/sources", "/other/api/sources", "//api/sources"):
        assert client.get(origin + path).status_code == 401


def test_only_unchanged_indexed_files_are_served(client, index_directory):
    assert client.get("/api/picture?source=2").headers["content-type"] == "image/jpeg"
    Image.new("RGB", (50, 50)).save(index_directory.with_name("footage") / "still.png")
    assert client.get("/api/picture?source=2").status_code == 400
    assert client.get("/api/picture?source=9").status_code == 400
    assert {client.get(path).status_code for path in ("/%2e%2e/app.py", "/docs")} == {404}
    assert [problem["kind"] for problem in client.get("/api/problems").json()] == ["changed"]


def test_uploads_are_limited(client):
    large_image = io.BytesIO()
    Image.new("1", (8000, 8000)).save(large_image, "png")
    assert "50,000,000 pixels" in client.post("/api/upload", content=large_image.getvalue()).text
    assert "not an image" in client.post("/api/upload", content=b"text").text
    assert client.post("/api/upload", content=bytes(MAX_BODY_BYTES + 1)).status_code == 413
    assert client.post("/api/upload", content=iter([b"no length"])).status_code == 411


def test_stored_person_is_searched_and_exported_without_the_footage(client, index_directory):
    shutil.rmtree(index_directory.with_name("footage"))
    query = {"picks": [HALL_FRAME | {"box": RED_BOX}], "source": 3}

    matches = client.post("/api/search", json=query).json()

    assert [(match["start"], match["stale"]) for match in matches] == [
        (2, "missing"),
        (0, "missing"),
    ]
    assert not client.get("/api/frame", params=HALL_FRAME).json()["available"]
    assert client.post("/api/export/html", json=query).text.count("data:image/jpeg") == 4
