import json
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from benchmarks import step_counts
from benchmarks.counting.operators import Operators
from swinmesh.configs.compose import load, recipe_of
from swinmesh.runtime.world import World
from swinmesh.tools.bench import timing
from swinmesh.tools.bench.contenders import COMMAND, OURS, PEERS, Setup, Step, allocations
from swinmesh.tools.cli import dispatch
from tests import nullgpu

CPU = torch.device("cpu")
SMALL = ["model=micro", "model.width=12", "model.depths=[2]", "model.heads=[3]"]
SMALL += ["data.image_size=16", "bench.batch_size=4", "bench.rounds=2"]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_TURN", 1e-9)


def bench(folder, *overrides):
    assert dispatch.main(["bench", *SMALL, f"run.dir={folder}", *overrides]) == 0
    return json.loads((folder / "bench.json").read_text())


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_contenders_take_turns_and_each_goes_first():
    calls = []
    times = timing.race({name: lambda name=name: calls.append(name) for name in "abc"}, 3, World())
    assert "".join(calls) == "a" + "abc" + "bca" + "cab"
    assert [len(own) for own in times.values()] == [3, 3, 3]


def test_ratios_pair_each_round_with_the_fastest_peer():
    seconds = {"ours": [1, 2, 4], "slow": [1, 9, 9], "fast": [2, 6, 4]}
    ours = timing.compare(seconds, 8, ["slow", "fast"])[0]
    assert (ours["against"], ours["images_per_second"]) == ("fast", 4)
    assert (ours["ratio"], ours["ratio_quartiles"]) == (2, [1.5, 2.5])


def test_operators_are_counted_as_by_hand():
    a, b = torch.ones(2, 3), torch.ones(3, 5)
    with Operators() as seen:
        (a @ b).t().contiguous().view(-1).relu()
    assert (seen.flops, seen.copied_bytes, seen.kernels) == (2 * 2 * 3 * 5, 40, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_allocations_are_counted_as_by_hand(device):
    def forward():
        torch.empty(3 * 1024, device=device)
        return torch.empty(1024, device=device)

    found = allocations(forward, lambda x: x.new_empty(4 * 1024), torch.device(device))
    assert (found["held_bytes"], found["peak_bytes"]) == (4 * 1024, 4 * 5 * 1024)


def test_all_libraries_train_the_same_network_in_full():
    setup = Setup(load([*SMALL, "model.drop_path=0"], command="bench"), CPU)
    steps = [Step(setup.model(library, False), setup) for library in (OURS, *PEERS)]
    assert len({tuple(sorted(p.numel() for p in step.parameters)) for step in steps}) == 1
    for step in steps:
        step()
        assert len(step.optimizer.state) == len(step.parameters)


def test_steps_are_reported_in_tables_and_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    parts = "bench.parts=[train,inference,techniques]"
    report = bench(tmp_path, parts, "bench.compile=false", "model.drop_path=0.5")
    assert (report["batch_size"], report["precision"]) == (4, "fp32")
    train, changed = by_name(report["train"]), by_name(report["techniques"])
    assert list(train) == [OURS, *PEERS]
    assert list(by_name(report["inference"])) == [OURS, *PEERS]
    for count in ("held_bytes_per_image", "peak_bytes"):
        assert 0 < train[OURS][count] < train["timm"][count]
    modes = ["train.recompute=full", OURS, "train.recompute=none"]
    held = [changed[name]["held_bytes_per_image"] for name in modes]
    assert held[0] < held[1] < held[2]
    assert f"{train['timm']['images_per_second']:,.2f}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_cpu_with_bf16_is_also_timed_in_fp32_and_then_beside_onnx_runtime(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    for module in ("swinmesh.runtime.devices", "swinmesh.tools.bench.command"):
        monkeypatch.setattr(f"{module}.cpu_has_bf16", lambda: True)
    report = bench(tmp_path, "bench.parts=[inference]", "bench.compile=false")
    assert report["precision"] == "bf16"
    assert list(by_name(report["inference"])) == [OURS, *PEERS]
    assert list(by_name(report["inference_fp32"])) == [OURS, *PEERS, "ONNX Runtime"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_cpus_product_routines_are_listed_with_one_choice_for_each_use(tmp_path):
    rows = bench(tmp_path, "bench.parts=[kernels]")["kernels"]
    uses = [row["name"].partition(",")[0] for row in rows if row["chosen"]]
    assert uses == ["forward", "input gradient", "weight gradient", "inference", "latency"]
    assert all(row["step_seconds"] > 0 for row in rows)


def test_our_step_does_less_work_than_timms(capsys):
    rows = step_counts.measure(load([*SMALL, "model.drop_path=0.5"], command="bench"))
    counted = by_name(rows)
    for count in ("flops", "copied_bytes"):
        assert 0 < counted[OURS][count] < counted["timm"][count]
    assert counted["model.drop_mode=multiply"]["flops"] > counted[OURS]["flops"]
    step_counts.show(rows)
    assert f"{counted['timm']['kernels']:,}" in capsys.readouterr().out


def test_the_loop_is_left_out_without_a_gpu(tmp_path, capsys):
    assert bench(tmp_path, "bench.parts=[loop]")["loop"] == []
    assert "it needs a GPU" in capsys.readouterr().out


@pytest.mark.slow
def test_loaders_and_the_loop_are_reported(tmp_path, capsys):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (8, 24, 24, 3))):
        path = tmp_path / "data" / ("train", "val")[index // 6] / f"class {index % 2}"
        path.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path / f"{index}.jpg")
    report = bench(
        tmp_path, "bench.parts=[loader,host]", "data=folder", f"data.root={tmp_path}/data"
    )
    assert {"data.loader=torch", "data.loader=torch, 8 px", "timm"} <= by_name(
        report["loader"]
    ).keys()
    assert [len(row["seconds"]) for row in report["host"]] == [2]
    assert "grad norm" not in capsys.readouterr().out

    pytest.importorskip("nvidia.dali")
    from benchmarks import loader_stages

    keys = [*SMALL, "data=folder", f"data.root={tmp_path}/data", "bench.rounds=2"]
    stages = by_name(loader_stages.measure(load(keys, command="bench")))
    assert all(row["images_per_second"] > 0 for row in stages.values())
    assert "Huffman decoding" in stages


@pytest.mark.slow
def test_ddp_is_reported(tmp_path):
    rows = bench(tmp_path, "bench.parts=[ddp]")["ddp"]
    assert [row["name"] for row in rows] == [OURS, "timm"]
    assert rows[0]["images_per_second"] == pytest.approx(8 / np.median(rows[0]["seconds"]))


def _train_on_cuda(folder):
    torch.backends.cudnn.enabled = False  # The null GPU has none.
    keys = "bench.parts=[train]", "bench.compile=false", "train.compile=false"
    return bench(folder, *keys, "model.kernels=plain")["train"]


@pytest.mark.slow
@nullgpu.required
def test_on_a_gpu_the_commands_own_step_is_in_the_race(tmp_path):
    rows = by_name(nullgpu.run(_train_on_cuda, tmp_path, zero_reads=True, true_flags=True))
    assert list(rows) == [OURS, *PEERS, COMMAND]
    assert rows[COMMAND]["against"] in PEERS
    assert len(rows[COMMAND]["seconds"]) == 2
    assert "peak_bytes" in rows[OURS].keys() - rows[COMMAND].keys()


@pytest.mark.slow
def test_compiled_contenders_are_reported(tmp_path):
    # Dynamo decides what is compiled again. Other tests have Inductor, which takes minutes here.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train = by_name(bench(tmp_path, "bench.parts=[train]")["train"])
    for name in (OURS, *PEERS):
        eager, compiled = train[name], train[f"{name}, compiled"]
        assert compiled["recompiles"] == 0
        assert compiled.keys() == eager.keys()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("nproc=2", "without nproc"),
        ("bench.parts=[trian]", "bench.parts"),
        ("bench.parts=[loop,nullgpu]", "benchmarks.gpu_pass"),
        ("bench.rounds=0", "bench.rounds"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, capsys, override, named):
    assert dispatch.main(["bench", override, f"run.dir={tmp_path}/run"]) == 1
    assert named in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_stored_config_that_names_the_null_gpu_still_loads(tmp_path):
    stored = load(["model=micro"]).plain()
    stored["bench"]["parts"] = ["nullgpu", "loop"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    assert load(config_dir=str(tmp_path), config_name="config").bench.parts == ("nullgpu", "loop")
    assert recipe_of(stored).model.name == "micro"
