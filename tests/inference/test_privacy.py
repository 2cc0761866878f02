"""A search, traced at the level of system calls so that compiled libraries are covered too."""

import os
import re
import shutil
import subprocess
import sys

import pytest

CALLS = "%network,openat,open,creat,mkdir,mkdirat,rename,renameat,renameat2"
WRITES = re.compile(r"O_WRONLY|O_RDWR|O_CREAT|^\d+ +(creat|mkdir|rename)")


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_search_sends_nothing_and_writes_only_output_and_cache(run_directory, scenes, tmp_path):
    home, cache, out, log = (tmp_path / name for name in ("home", "cache", "out", "calls"))
    for directory in (home, cache, out):
        directory.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": home, "XDG_CACHE_HOME": cache}
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    query, *gallery = sorted((scenes / "images/test").iterdir())[:3]
    strace = ["strace", "-f", "--seccomp-bpf", "-e", f"trace={CALLS}", "-o", log]
    search = ["search", query, *gallery, "--box", "10,10,60,150", "--html", out / "matches.html"]
    program = [
        sys.executable,
        "-m",
        "person_search",
        *search,
        "--model",
        run_directory,
        "--device",
        "cpu",
    ]

    process = subprocess.run([*strace, *program], env=environment, cwd=home, capture_output=True)

    assert (process.returncode, process.stderr) == (0, f"Wrote {out / 'matches.html'}.\n".encode())
    calls = log.read_text().splitlines()
    assert any("onnxruntime" in call for call in calls)
    assert [call for call in calls if "AF_INET" in call and " connect(" in call] == []
    assert [call for call in calls if re.match(r"\d+ +send", call)] == []
    writes = [call for call in calls if WRITES.search(call) and "EEXIST" not in call]
    written = {re.search(r'"(.*?)"', call)[1] for call in writes}
    assert any(path.startswith(str(out)) for path in written)
    allowed = str(out), str(cache), "/dev/null", "/dev/shm/sem."  # the last is a semaphore
    assert [path for path in written if not path.startswith(allowed)] == []
