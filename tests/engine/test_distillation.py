import json
import math
import shutil

import pytest
import torch
from torch.nn import functional
from training_hooks import assert_resume_is_exact, load_checkpoint, read_csv, train_until_step

import person_search
from person_search import InputError
from person_search.config.loader import load_recipe
from person_search.config.schema import DistillationConfig
from person_search.data.datasets.base import relabel_identities
from person_search.data.datasets.registry import load_dataset
from person_search.engine.distillation import DistillationLoss
from person_search.engine.trainer import Trainer
from person_search.inference.device import Runtime
from person_search.models.factory import build_network
from person_search.models.weights import read_provenance, save_weights
from person_search.structures import IGNORE_LABEL

LOSS_NAMES = {"loss_distill_cosine", "loss_distill_kl", "loss_distill_gram"}


@pytest.fixture(scope="module")
def teacher_path(small_crops, tmp_path_factory):
    path = tmp_path_factory.mktemp("private-name") / "teacher.safetensors"
    overrides = small_crops | {"model.embedder.dim": 8, "model.crops": [96, 48]}
    save_weights(path, build_network(load_recipe("pcb", overrides).model), {})
    return path


@pytest.fixture
def unlabelled_scenes(scenes, tmp_path_factory):
    root = shutil.copytree(scenes, tmp_path_factory.mktemp("unlabelled"), dirs_exist_ok=True)
    document = json.loads((root / "train.json").read_bytes())
    for annotation in document["annotations"]:
        annotation["person_id"] = -1
    (root / "train.json").write_text(json.dumps(document))
    return root


def test_distillation_losses_match_hand_computed_values():
    teacher = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    criterion = DistillationLoss(DistillationConfig(scale=math.log(3)), 3, 3)

    losses = {name: loss.item() for name, loss in criterion(torch.eye(3), teacher).items()}

    # Rows 0 and 1 have neighbour probabilities (3/4, 1/4) against the student's (1/2, 1/2).
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert losses["loss_distill_cosine"] == pytest.approx(5 * 2 / 3)
    assert losses["loss_distill_kl"] == pytest.approx(2 / 3 * divergence, rel=1e-5)
    assert losses["loss_distill_gram"] == pytest.approx(100 * 2 / 9)
    assert sum(criterion(teacher, teacher).values()) == 0


def test_distillation_loss_is_finite_for_one_crop():
    embeddings = functional.normalize(torch.ones(1, 4)).requires_grad_()
    losses = DistillationLoss(DistillationConfig(), 4, 2)(embeddings, torch.eye(1, 2))
    sum(losses.values()).backward()
    assert embeddings.grad.isfinite().all()


def test_student_learns_from_unlabelled_people_alone(
    small_crops, teacher_path, unlabelled_scenes, tmp_path
):
    overrides = small_crops | {"train.teacher": str(teacher_path), "train.steps": 8}
    overrides["model.embedder.neck"] = False  # it would centre the teacher's mean direction away
    person_search.train("bnneck-quick", unlabelled_scenes, tmp_path, overrides=overrides)

    rows = read_csv(tmp_path / "curves.csv")
    assert {key for key in rows[0] if key.startswith("loss_")} == LOSS_NAMES
    assert rows[-1]["loss_distill_cosine"] < 0.8 * rows[0]["loss_distill_cosine"]
    assert load_checkpoint(tmp_path)["distillation"]["projection.weight"].shape == (48, 512)
    weights_path = tmp_path / "model.safetensors"
    assert read_provenance(weights_path)["recipe"]["train"]["teacher"] == teacher_path.name
    assert b"private-name" not in weights_path.read_bytes()


def test_joint_distillation_with_batch_augmentation_resumes_exactly(
    teacher_path, scenes, crops, tmp_path
):
    overrides = {
        "model": {"backbone.pretrained": None, "crops": [80, 32], "head.rois": 8},
        "data": {"window": [96, 96], "crops_per_picture": 4},
        "train": {"teacher": str(teacher_path), "steps": 3, "batch": 2, "full_batch": 2},
    }
    assert_resume_is_exact(3, "small-distill", [scenes, crops], tmp_path, overrides)
    assert LOSS_NAMES | {"loss_objectness"} <= set(read_csv(tmp_path / "resumed/curves.csv")[0])


def test_mixed_crops_are_excluded_from_identity_losses(small_crops, teacher_path, scenes):
    distillation = {"identity_losses": True, "mixing": 0.5}
    overrides = {"train.teacher": str(teacher_path), "train.distillation": distillation}
    recipe = load_recipe("bnneck", small_crops | overrides | {"train.batch": 32})
    trainer = Trainer(recipe, [0] * 24, Runtime.from_options("cpu"))
    [batch] = next(iter(trainer.build_loader(relabel_identities(load_dataset(scenes).train))))

    inputs = trainer.prepare_inputs(batch)

    assert batch.crops.shape[2:] == (96, 48)  # the teacher's size, which is larger
    is_changed = (inputs["crops"] - batch.crops / 255).abs().amax((1, 2, 3)) > 1e-3
    assert is_changed.any()
    assert (inputs["labels"][is_changed] == IGNORE_LABEL).all()
    assert LOSS_NAMES | {"loss_softmax"} <= set(trainer.run_step([batch]))


def test_resume_rejects_a_changed_teacher(small_crops, teacher_path, crops, tmp_path):
    copied_path = shutil.copy(teacher_path, tmp_path)
    overrides = small_crops | {"train.teacher": copied_path}
    train_until_step(2, "bnneck-quick", crops, tmp_path / "run", overrides)
    network = build_network(load_recipe("bnneck-quick", small_crops).model)
    save_weights(tmp_path / teacher_path.name, network, {})
    with pytest.raises(InputError, match=r"train\.teacher=.* have changed"):
        person_search.train("bnneck-quick", crops, tmp_path / "run", overrides=overrides)


def test_one_step_network_rejects_a_teacher(tiny_config, teacher_path, scenes, tmp_path):
    overrides = {"train.teacher": str(teacher_path)}
    with pytest.raises(InputError, match=r"model\.embed_crops"):
        person_search.train(tiny_config, scenes, tmp_path, overrides=overrides)
