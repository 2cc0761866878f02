import numpy as np
import pytest
import torch
from torch.nn import functional

import person_search
from person_search import InputError, People
from person_search.models.weights import load_weights
from person_search.retrieval.adaptation import get_pair_masks, read_tracks
from person_search.retrieval.extraction import FrameDetections
from person_search.retrieval.index import IndexSettings
from person_search.retrieval.indexer import open_for_writing
from person_search.retrieval.tracker import Track

PEOPLE_PER_FRAME, FRAMES_PER_TRACK = 3, 6


def write_index(directory, model, nuisance_std=1.0, group_count=20, people=PEOPLE_PER_FRAME):
    """Store groups of tracks whose views vary along four directions, as if with the lighting."""
    weights, rng = load_weights(model), np.random.default_rng(0)
    dim = weights.network.embedder.dim
    nuisance = rng.normal(size=(4, dim))
    settings = IndexSettings(weights.compute_fingerprint(), False, 2, 0.5)
    with open_for_writing(directory, settings, weights.path) as index, index.transaction():
        source = index.add_source(directory / "deleted.mp4")
        for group in range(group_count):
            identities = rng.normal(size=(people, dim))
            tracks = [Track(group * people + row, 0, 0) for row in range(people)]
            for frame in range(FRAMES_PER_TRACK):
                views = identities + rng.normal(0, nuisance_std, (people, 4)) @ nuisance
                views /= np.linalg.norm(views, axis=1, keepdims=True)
                detections = People(np.ones((people, 4)), np.ones(people), views)
                time = 10.0 * group + frame
                stored = FrameDetections("", time, detections, tracks, [b""] * people)
                index.add_frame(source.id, stored)
    return directory


def test_adapt_whitens_embeddings_and_keeps_detector(cli, scenes, tmp_path):
    out = tmp_path / "adapted.safetensors"
    report = cli("adapt", write_index(tmp_path / "index", "default"), "--out", out, "--json").json
    assert report["adapted"]
    assert report["before"] < 0.9 < report["after"]
    assert str(tmp_path).encode() not in out.read_bytes()

    frame = sorted(scenes.rglob("*.jpg"))[0]
    models = [person_search.load(name, precision="fp32") for name in ("default", out)]
    [before], [after] = (model.find([frame]) for model in models)
    [whitening] = load_weights(out).network.adaptations
    assert len(before)
    np.testing.assert_array_equal(after.boxes, before.boxes)
    expected = whitening(torch.from_numpy(before.embeddings))
    np.testing.assert_allclose(after.embeddings, expected, atol=1e-5)
    assert models[1].threshold == models[0].threshold


def test_adapt_keeps_starting_weights_without_held_out_gain(run_directory, tmp_path):
    index = write_index(tmp_path / "index", run_directory, nuisance_std=0.01)
    out = tmp_path / "adapted.safetensors"
    for _ in range(2):  # the second call replaces the first one's output
        assert not person_search.adapt(index, out)["adapted"]

    actual, expected = (load_weights(name).network for name in (out, run_directory))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual.threshold == expected.threshold


def test_adapt_appends_to_earlier_adaptation(run_directory, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    person_search.adapt(write_index(tmp_path / "a", run_directory), first)
    person_search.adapt(write_index(tmp_path / "b", first), second)

    crops = torch.rand(2, 3, 96, 48)
    once, twice = (load_weights(path).network for path in (first, second))
    expected = twice.adaptations[1](functional.normalize(once(crops=crops)))
    torch.testing.assert_close(twice(crops=crops), expected)


def test_negative_pairs_are_other_tracks_in_same_frames(tmp_path):
    with person_search.Index(write_index(tmp_path / "index", "default", group_count=2)) as index:
        is_positive, is_negative = get_pair_masks(read_tracks(index, deadline=np.inf))
    tracks = torch.arange(2 * PEOPLE_PER_FRAME).repeat_interleave(FRAMES_PER_TRACK)
    groups = tracks // PEOPLE_PER_FRAME

    assert is_positive.sum(1).eq(FRAMES_PER_TRACK - 1).all()
    assert is_negative.equal((groups[:, None] == groups) & (tracks[:, None] != tracks))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group_count": 3}, "at least 20 tracks"), ({"people": 1}, "share a frame")],
)
def test_adapt_refuses_too_little_footage(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        person_search.adapt(write_index(tmp_path / "index", "default", **options), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_adapt_refuses_histogram_and_foreign_output(index_directory, tmp_path):
    with pytest.raises(InputError, match="no weights"):
        person_search.adapt(index_directory, tmp_path / "out")
    index = write_index(tmp_path / "other", "default")
    (notes := tmp_path / "notes.txt").write_text("notes")
    for out in (notes, index / "model.safetensors"):
        with pytest.raises(InputError, match="Refusing to overwrite"):
            person_search.adapt(index, out)
    assert notes.read_text() == "notes"
