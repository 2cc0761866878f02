"""Usage: kill_training.py RECIPE DATA OUTPUT_DIRECTORY KILL_COUNT

Trains OUTPUT_DIRECTORY/uninterrupted, then OUTPUT_DIRECTORY/killed with SIGKILLs at random times.
Runs are forked, so that they share the import time.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import person_search
from person_search.engine import train_loop

recipe, data, output_directory = map(Path, sys.argv[1:4])
kill_count = int(sys.argv[4])
train = person_search.train
train_loop.CHECKPOINT_INTERVAL_SECONDS = 0
overrides = {"train.steps": 2 + 2 * kill_count, "train.crop_stage": 0.3}
checkpoint_path = output_directory / "killed" / "checkpoint.pt"


def fork_run(name):
    if not (pid := os.fork()):
        train(recipe, data, output_directory / name, overrides=overrides, device="cpu")
        os._exit(0)
    return pid


def get_checkpoint_mtime():
    return checkpoint_path.exists() and checkpoint_path.stat().st_mtime_ns


start_time = time.monotonic()
assert os.waitpid(fork_run("uninterrupted"), 0)[1] == 0
step_seconds = (time.monotonic() - start_time) / overrides["train.steps"]
random.seed(0)
for _ in range(kill_count):
    previous_mtime, pid = get_checkpoint_mtime(), fork_run("killed")
    # Most kills follow a new checkpoint, so that the run progresses on a machine of any speed.
    wait_for_checkpoint = random.random() < 0.8
    while wait_for_checkpoint and get_checkpoint_mtime() == previous_mtime:
        assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the run exited before it was killed"
        time.sleep(0.01)
    time.sleep(random.uniform(0, step_seconds))
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
assert os.waitpid(fork_run("killed"), 0)[1] == 0
