import os

import pytest

from person_search import InputError
from person_search.utils.file_io import GENERATOR, atomic_write, write_output


def test_atomic_write_keeps_the_old_file_after_an_exception(tmp_path):
    (path := tmp_path / "file").write_text("old")

    def write_and_fail():
        with atomic_write(path) as file:
            file.write(b"partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_fail()

    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    "content",
    ["", f"{GENERATOR}{'x' * 10**6}", f"{'x' * 10**6}{GENERATOR}"],
    ids=["empty", "head", "tail"],
)
def test_write_output_replaces_an_empty_or_generated_file(tmp_path, content):
    (path := tmp_path / "file").write_text(content)
    write_output(path, b"new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("name", ["notes", "link", "pipe", "directory", "notes/below"])
def test_write_output_refuses_anything_else(tmp_path, name):
    (tmp_path / "notes").write_text("my notes")
    (tmp_path / "link").symlink_to("notes")
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(InputError, match=name):
        write_output(tmp_path / name, b"new")

    assert (tmp_path / "link").read_text() == "my notes"
