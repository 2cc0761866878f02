"""Usage: generate_format_fixture.py DIRECTORY ARCHIVE. Archives the stored formats.

Large tensors repeat their first few values, so that the archive stays small.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

import person_search
from person_search.engine.trainer import Trainer

PERIOD = 61
directory, archive = (Path(argument).resolve() for argument in sys.argv[1:])
tiny_config = Path(__file__).resolve().parents[1] / "fixtures" / "tiny.yaml"
run_step = Trainer.run_step


def run_step_and_interrupt(trainer, micro_batches):
    losses = run_step(trainer, micro_batches)
    moments = [moment for state in trainer.optimizer.state.values() for moment in state.values()]
    for tensor in (*trainer.network.state_dict().values(), *moments):
        if tensor.numel() > 2 * PERIOD:
            indices = torch.arange(tensor.numel()).view(tensor.shape) % PERIOD
            tensor.copy_(tensor.flatten()[indices])
    trainer.network.threshold = 0.9
    signal.raise_signal(signal.SIGINT)
    return losses


person_search.generate_scenes(directory / "data", frames=9, people=9)
os.chdir(directory)
Trainer.run_step = run_step_and_interrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
with suppress(KeyboardInterrupt):
    person_search.train(tiny_config, "data", "run")
shutil.rmtree("run/tensorboard")
for image_path in Path("run").glob("*.png"):
    image_path.unlink()

model = person_search.load("run", detector="data", precision="fp32")
totals = person_search.index("data/images/test", "index", model)
metrics = model.evaluate("data", save_results="results.npz")
matches = model.search("data/images/test/00000.jpg", "index", person=1, top=99)
expected = {"people": totals["people"], "metrics": asdict(metrics), **matches.to_dict()}
Path("expected.json").write_text(json.dumps(expected))
with tarfile.open(archive, "w:xz", preset=9) as file:
    for name in ("data", "run", "index", "results.npz", "expected.json"):
        file.add(name)
