from functools import partial

import torch
from torch.utils.data import DataLoader

import person_search
from person_search.data.build import BatchElementDataset, collate_micro_batches


def test_micro_batches_from_a_worker_unpack_to_the_dataset_samples(scenes):
    frames = person_search.create_dataset("fast", scenes, overrides={"data.collage": None})
    crops = person_search.create_dataset("pcb-cpu", scenes)
    loader = DataLoader(
        BatchElementDataset(frames, crops, crops_per_element=2),
        batch_sampler=[[0, 1, 2]],
        collate_fn=partial(collate_micro_batches, micro_batch_size=2),
        num_workers=1,
    )

    [[first, second]] = loader

    assert (first.size, second.size) == (2, 1)
    images, targets = first.unpack_frames(torch.device("cpu"))
    torch.testing.assert_close([*zip(images, targets, strict=True)], [frames[0], frames[1]])
    torch.testing.assert_close(
        [*zip(second.crops, second.labels.tolist(), strict=True)], [crops[4], crops[5]]
    )
