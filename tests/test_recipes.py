import pytest

from person_search import InputError
from person_search.config.loader import list_builtin_recipes, load_recipe, parse_overrides


def test_builtin_recipes_load_and_are_distinct():
    recipes = {name: load_recipe(name) for name in list_builtin_recipes()}
    assert {"fast", "oim", "nae", "seqnet"} <= set(recipes)
    assert len(set(recipes.values())) == len(recipes)


@pytest.mark.parametrize("name", ["oim", "nae", "seqnet"])
def test_cpu_recipe_keeps_the_published_architecture(name):
    def get_architecture(model):
        parts = model.backbone.name, model.backbone.split, model.embedder.kind, model.embedder.dim
        return *parts, model.first_head is None, model.confidence_weighting

    assert get_architecture(load_recipe(f"{name}-cpu").model) == get_architecture(
        load_recipe(name).model
    )


def test_recipe_inherits_from_bases_and_applies_overrides(tmp_path):
    (tmp_path / "first.yaml").write_text("\ufeffbase: oim\r\ntrain:\r\n  lr: 1e-4\r\n", "utf-8")
    (tmp_path / "second.yaml").write_text("base: first.yaml\ntrain.batch: 4\n")

    recipe = load_recipe(tmp_path / "second.yaml", parse_overrides(["model.head.roi_size=[8,3]"]))

    assert (recipe.train.lr, recipe.train.batch, recipe.train.steps) == (1e-4, 4, 50000)
    assert recipe.model.head.roi_size == (8, 3)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.stepz=3", "unknown key 'train.stepz'. Did you mean 'train.steps'?"),
        ("trian.lr=1", "unknown key 'trian.lr'. Did you mean 'train.lr'?"),
        ("lr=1", "Did you mean 'train.lr'?"),
        ("model.embedder.oim.queu=1", "Did you mean 'model.embedder.oim.queue'?"),
        ("model.embedder.batch_norm=true", "does not apply to this kind"),
        ("train.lr=-1", "'train.lr' cannot be -1"),
        ("train.lr", "KEY=VALUE"),
        ("train.lr=[", "not valid YAML"),
    ],
)
def test_invalid_override_error_names_the_key(assignment, message):
    with pytest.raises(InputError) as error:
        load_recipe("fast", parse_overrides([assignment]))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "holds no settings"), ("base: a.yaml", "its own base"), ("base: fats", "mean 'fast'")],
)
def test_invalid_recipe_file_raises_input_error(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "a.yaml")
