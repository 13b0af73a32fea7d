import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from swinmesh.configs.compose import load
from swinmesh.runtime.errors import UserError


def test_keys_and_groups_combine_with_no_prefix():
    config = load(["experiment=cifar10_micro", "optim=sgd", "optim.dampening=0", "schedule=step"])
    assert (config.model.name, config.data.size, config.optim.lr) == ("micro", (32, 32), 1e-3)
    assert config.optim.options == {"momentum": 0.9, "nesterov": True, "dampening": 0}
    assert load(["experiment=cifar10_micro", "model=tiny"]).data.size == (224, 224)
    assert load(["data.image_size=[200,264]", "++seed=3"]).data.size == (200, 264)


def test_another_augmentation_replaces_the_experiments():
    assert load(["experiment=cifar10_micro"]).augment.padding == 4
    for name in ("none", "basic", "swin"):
        chosen = f"augment={name}"
        assert load(["experiment=cifar10_micro", chosen]).augment == load([chosen]).augment


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=8", "no key train.batchsize. Did you mean train.batch_size?"),
        ("+train.batchsize=8", "Did you mean train.batch_size?"),
        ("batch_size=8", "Did you mean train.batch_size?"),
        ("modle=tiny", "Did you mean model?"),
        ("model=tin", "Did you mean tiny?"),
        ("train=3", "train is a section"),
        ("train.batch_size=0", "train.batch_size=0 is not valid: it should be greater than 0"),
        ("train.batch_size=true", "train.batch_size=true is not valid"),
        ("train.batch_size=", "has no value"),
        ("train.precision=fp8", "'bf16', 'fp16' or 'fp64'"),
        ("train.compile=maybe", "should be 'auto', or should be a valid boolean"),
        ("optim.lr=nan", "optim.lr=NaN is not valid"),
        ("model.drop_path=1", "less than 1"),
        ("model.heads=[5,6,12,24]", "5 heads do not divide the 96 channels of stage 1"),
        ("seed=0,1", "swinmesh sweep"),
        ("seed=[0", "cannot be read"),
        ("run.accept=[seed]", "Name its folder with run.dir"),
        ("seed", "Write key=value"),
        ("seed=${nothing}", "nothing"),
        ("augment.crop_scale=[0.5]", "crop_scale=[0.5] is not valid: it should have 2 values."),
        ("augment.crop_scale=[1,1,1]", "it should have at most 2 values."),
        ("model.qk_norm=2", "There is no key model.qk_norm. `--help`"),
        ("data.image_size=10000000000", "data.image_size=10000000000 is not valid"),
        ("augment.padding=10000000000", "less than or equal to 65536"),
        ("optim.lr=1e39", "optim.lr=1e+39 is not valid"),
        ("schedule.warmup_epochs=1e308", "schedule.warmup_epochs=1e+308 is not valid"),
        ("model.width=960000", "over 100 billion parameters"),
        ("model.depths=[2,2,2000,2]", "over 1,000 blocks"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(override, message):
    with pytest.raises(UserError) as raised:
        load([override])
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@settings(max_examples=20)
@given(st.text("a0 1e=,:/\\[]()é'*#", min_size=1, max_size=8).filter(lambda text: text[0] != "'"))
def test_a_path_is_taken_as_typed(path):
    assert load([f"data.root={path}"]).data.root == path


def test_the_default_run_dir_follows_the_recipe_and_not_the_layout():
    def folder(*overrides):
        return load(["experiment=digits", *overrides]).run.dir

    assert folder().startswith("runs/digits-")
    assert folder() == folder("nproc=2", "parallel.tp=2", "train.stop_at=3", "data.workers=1")
    assert len({folder(), folder("seed=1"), folder("model=tiny"), folder("optim=sgd")}) == 4


def test_a_users_own_folder_adds_groups_and_primary_configs(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults:\n  - override /model: small\ntrain:\n  {}: 7\n"
    (tmp_path / "experiment/mine.yaml").write_text(recipe.format("epochs"))
    (tmp_path / "experiment/typo.yaml").write_text(recipe.format("epoch"))
    (tmp_path / "experiment/torn.yaml").write_text("train: [")
    (tmp_path / "own.yaml").write_text("defaults: [config, _self_]\nseed: 5\n")
    folder = str(tmp_path)

    config = load(["experiment=mine"], config_dir=folder, config_name="own")
    assert (config.model.name, config.train.epochs, config.seed) == ("small", 7, 5)
    with pytest.raises(UserError, match=r"Did you mean train\.epochs"):
        load(["experiment=typo"], config_dir=folder)
    with pytest.raises(UserError, match=r"torn\.yaml"):
        load(["experiment=torn"], config_dir=folder)


@pytest.mark.parametrize(
    "text",
    ["seed: 1\n", "defaults:\n  - override /model: small\n", "seed: 1\n# @package _global_\n"],
)
def test_an_experiment_without_hydras_header_is_told_of_it(tmp_path, text):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text)
    with pytest.raises(UserError, match="`# @package _global_` above its first key"):
        load(["experiment=mine"], config_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("defaults: [override /task: mine]", r"find 'task/mine'\. The options are [\w, ]+\."),
        ("seed: ${nothing}", r"'nothing' not found \(in seed\)"),
        ("train: [1]", "'experiment/mine': .* Cannot merge DictConfig with ListConfig"),
    ],
)
def test_hydras_refusal_of_a_file_ends_with_its_cause(tmp_path, text, ending):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    with pytest.raises(UserError, match=f"{ending}$"):
        load(["experiment=mine"], config_dir=str(tmp_path))


def test_a_resolved_config_loads_again_as_itself(tmp_path):
    config = load(["experiment=digits", "optim=lamb"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.plain()))
    assert load(config_dir=str(tmp_path), config_name="config").plain() == config.plain()
