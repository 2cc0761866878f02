"""Usage: kill_indexing.py FOOTAGE INDEX KILL_COUNT.

Kills `index` at random times, lets it finish, and prints the number of distinct frame counts at
which a kill occurred. Each run is forked from this process, to avoid repeating the imports.
"""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import synthetic_video

from person_search import Index, index
from person_search.retrieval import indexer, simhash

footage, index_directory, kill_count = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
simhash.SHARD_SIZE = 16
indexer.COMMIT_INTERVAL_SECONDS = 0
model = synthetic_video.create_model()
random.seed(0)
# Fills the cache of the rotation before the first fork.
simhash.compute_codes(model.embed(synthetic_video.draw_frame([], 0), [synthetic_video.RED_BOX]))
delay_seconds = 0.002
frame_counts = [0]
while len(frame_counts) <= kill_count:
    if not (pid := os.fork()):
        index(footage, index_directory, model)
        os._exit(0)
    time.sleep(delay_seconds * random.uniform(0.5, 1.5))
    os.kill(pid, signal.SIGKILL)
    if (status := os.waitpid(pid, 0)[1]) == 0:  # it finished first, so this kill does not count
        shutil.rmtree(index_directory)
        delay_seconds /= 2
        continue
    assert status == signal.SIGKILL
    frame_counts.append(0)
    if (index_directory / "index.sqlite").exists():
        with Index(index_directory) as opened:
            assert opened.execute("PRAGMA integrity_check") == [("ok",)]
            frame_counts[-1] = opened.get_totals()["frames"]
    # Adapt the delay, so that kills occur during the work on a machine of any speed.
    delay_seconds *= 0.8 if frame_counts[-1] != frame_counts[-2] else 1.5
index(footage, index_directory, model)
print(len(set(frame_counts)))
