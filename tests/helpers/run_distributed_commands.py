"""Usage: run_distributed_commands.py JSON

Runs a list of commands in one process, and checks after each training step that all ranks hold the
same parameters and buffers.
"""

import json
import sys

import torch

from person_search.cli.main import main
from person_search.engine.trainer import Trainer
from person_search.utils import distributed

run_step = Trainer.run_step


def run_step_and_compare_ranks(trainer, micro_batches):
    metrics = run_step(trainer, micro_batches)
    state = trainer.model.state_dict()
    local_sums = {key: tensor.double().sum().item() for key, tensor in state.items()}
    assert all(sums == local_sums for sums in distributed.all_gather_object(local_sums))
    return metrics


Trainer.run_step = run_step_and_compare_ranks
torch.set_num_threads(1)
for arguments in json.loads(sys.argv[1]):
    print(f"exit {main(arguments)}", file=sys.stderr, flush=True)
