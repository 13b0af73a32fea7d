"""The commands as a user runs them on GPUs, here on null ones, which read back only zeros."""

import gc
import io
import logging
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from benchmarks import host_loop
from benchmarks.nullgpu import Counters
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.configs.compose import load
from swinmesh.engine.graphs import choice, rehearsal
from swinmesh.engine.graphs.capture import _Recorder
from swinmesh.run import build, initial, tasks
from swinmesh.runtime.world import World, join
from swinmesh.tools.cli import dispatch
from tests import jobs, nullgpu

pytestmark = [nullgpu.required, pytest.mark.slow]

MODEL = ["model=micro", "model.width=32", "model.depths=[2,1]", "model.heads=[2,4]"]
RUN = [*MODEL, "train.batch_size=32", "train.max_steps=4", "data.synthetic_val=10"]
RUN += ["data.workers=1", "ema.enabled=true", "train.micro_batch_size=12"]


def swinmesh(*command, gpus=2, logs=None):
    """The output of a command that ends well."""
    null = [sys.executable, "-m", "benchmarks.nullgpu", "--zero-reads", "--true-flags"]
    null += [f"--gpus={gpus}", *([f"--log-dir={logs}"] if logs else [])]
    status, output = jobs.finish(jobs.start(command, prefix=null), timeout=850)
    assert status == 0, output
    return output


# Only the first measures its kernels and compiles, which takes a minute.
QUICK = ["model.kernels=fused", "train.compile=false", "data.loader=torch"]
LARGE = ["train.batch_size=256", "train.micro_batch_size=256", "data.image_size=128"]
ONE_STAGE = ["model.depths=[2]", "model.heads=[2]", "train.micro_batch_size=8"]
LAYOUTS = {
    "fsdp": (["parallel.dp_mode=fsdp"], "No CUDA graphs: the layout fsdp 2"),
    "tp": (["parallel.tp=2", "parallel.stages=[batch,heads]"], "No CUDA graphs"),
    "windows": (["parallel.tp=2", "parallel.stages=[windows,windows]"], "No CUDA graphs"),
}


def commands(folder, keys):
    """To train for two steps, to resume, and to score the run."""
    train = ["train", *RUN, *keys, f"run.dir={folder}/run"]
    scoring = [key for key in keys if key.startswith(("parallel", "model.kernels", "nproc"))]
    scoring += [f"checkpoint={folder}/run", f"run.dir={folder}/scored"]
    return [*train, "train.stop_at=2"], train, ["eval", *scoring]


def assert_resumed_and_scored(folder, said):
    log = (folder / "run/train.log").read_text()
    for text in ("on cuda, bf16", said, "Resuming after step 2"):
        assert text in log
    assert Checkpoint.open(folder / "run").step == 4
    assert [jobs.result(folder / name)["count"] for name in ("run", "scored")] == [10, 10]


def test_a_run_trains_resumes_and_is_scored_on_two_gpus(tmp_path):
    *_, scored = (
        swinmesh(*command, logs=tmp_path / "logs")
        for command in commands(tmp_path, [*ONE_STAGE, "nproc=2"])
    )
    assert "count 10" in scored
    assert_resumed_and_scored(tmp_path, "CUDA graphs: the whole step, captured")
    nullgpu.assert_ranks_match(tmp_path / "logs")


def test_sharded_runs_train_resume_and_are_scored_on_two_gpus(tmp_path):
    every = [c for n, (keys, _) in LAYOUTS.items() for c in commands(tmp_path / n, QUICK + keys)]
    null = {"zero_reads": True, "true_flags": True, "log_dir": tmp_path / "logs", "timeout": 850}
    nullgpu.on_ranks(2, jobs.run_all, every, **null)
    for name, (_, said) in LAYOUTS.items():
        assert_resumed_and_scored(tmp_path / name, said)
    calls = nullgpu.assert_ranks_match(tmp_path / "logs")
    assert "bfloat16" in {line.split()[-1] for line in calls if "all_gather" in line}


def test_a_step_of_tiny_with_graphs_makes_few_launches_and_never_waits():
    keys = ["model=tiny", "bench.rounds=1", "train.compile=false", "ema.enabled=true"]
    keys.append("model.kernels=fused")
    graphs, ordinary = host_loop.measure(load(keys, command="bench"))
    assert (graphs["captured"], graphs["syncs"], ordinary["syncs"]) == (True, 0, 0)
    assert graphs["kernels"] < 100 < ordinary["kernels"]


def _doctor():
    """The test above builds and launches tiny's kernels."""
    torch.backends.cudnn.enabled = False
    nullgpu.without_kernels()
    nullgpu.compile_quickly()
    with redirect_stdout(io.StringIO()) as report:
        return dispatch.main(["doctor"]), report.getvalue()


def test_doctor_reports_every_check_and_fails_only_on_dali():
    """DALI carries a CUDA runtime of its own, which finds no GPU here."""
    status, report = nullgpu.run(_doctor, gpus=2, zero_reads=True, true_flags=True, timeout=880)
    failed = [line for line in report.splitlines() if "FAILED" in line]
    assert (status, len(failed)) == ((1, 2) if find_spec("nvidia.dali") else (0, 0)), report
    assert all("DALI cannot run here" in line for line in failed)
    for line in ("GPU 1 ", "stage 4 mlp, layers", "tiny, fused", "plain, fp16", "dp 2, graphs"):
        assert line in report


def _steps(*keys, world=None):
    torch.backends.cudnn.enabled = False
    config, world = load([*RUN, *QUICK, *keys]), world or World(device=torch.device("cuda", 0))
    module, layout = initial.initial_model(config, range(10)), build.check(config, world.size)
    return choice.Steps(build.train_step(config, module, layout, world), world)


def _replays_before_all_reduces(steps):
    """For each all-reduce of a step, the number of replays before it; then the number of all."""
    all_reduce, before, found = dist.all_reduce, Counters.read(), []

    def counted(*args, **options):
        assert options["async_op"]
        found.append((Counters.read() - before).graph_replays)
        return all_reduce(*args, **options)

    dist.all_reduce = counted
    steps(0, 1e-3, *rehearsal.noise_batch(steps.step, seed=0))
    dist.all_reduce = all_reduce
    made = Counters.read() - before
    assert (made.collectives, made.syncs) == (len(found), 0)
    return [*found, made.graph_replays]


def _recorded():
    """A copy from the host would be replayed from memory that has long been reused."""
    record, copies, captured = _Recorder.record, [], []

    def counted(recorder, work):
        def watched(pause):
            before = Counters.read()
            work(pause)
            copies.append((Counters.read() - before).copies_to_device)

        return record(recorder, watched)

    _Recorder.record = counted
    for keys in (
        ["train.precision=fp16", "optim.layer_decay=0.9"],
        ["model.kernels=plain", "train.recompute=full"],
        ["model.kernels=plain", "optim=lamb"],
        ["train.precision=fp64"],
    ):
        (steps := _steps("train.cuda_graphs=true", *keys)).prepare()
        captured.append(steps.captured and steps.captured.captures_update)
    return captured, set(copies), _replays_before_all_reduces(steps)


def test_every_form_is_captured_as_one_graph_a_pass_and_no_graph_reads_the_host():
    found = nullgpu.run(_recorded, zero_reads=True)
    assert found == ([True, True, False, False], {0}, [3])


def _overlapped():
    keys = ["train.cuda_graphs=true", "model.kernels=plain", "model.drop_path=0"]
    keys += ["model.depths=[1,1,1]", "model.heads=[2,2,2]"]
    with join() as world:
        (steps := _steps(*keys, world=world)).prepare()
        with_graphs = _replays_before_all_reduces(steps)
        if world.rank:
            steps.release()
        return with_graphs, _replays_before_all_reduces(steps)


def test_all_reduces_start_between_the_last_graphs_and_a_rank_without_graphs_matches(tmp_path):
    found = nullgpu.on_ranks(2, _overlapped, zero_reads=True, log_dir=tmp_path)
    between = [4, 5, 6, 7]  # Two micro-batches of three graphs each, and the update.
    assert found == [(between, between), (between, [0, 0, 0, 0])]
    nullgpu.assert_ranks_match(tmp_path)


def _reserved():
    nullgpu.without_kernels()
    steps = _steps("train.cuda_graphs=true", "model.kernels=plain", *LARGE)
    steps.step(0, 1e-3, *rehearsal.noise_batch(steps.step, seed=0))
    ordinary = torch.cuda.max_memory_reserved()
    steps.prepare()
    return steps.captured is not None, torch.cuda.max_memory_reserved() / ordinary


def test_capturing_and_checking_never_hold_the_memory_of_two_passes():
    captured, growth = nullgpu.run(_reserved, zero_reads=True)
    assert captured
    assert growth < 1.4


def _gibibytes(recipes):
    """The most that torch takes from the card, in the plain form, which needs the most."""
    nullgpu.without_kernels()
    torch.backends.cudnn.enabled = False
    world, found = World(device=torch.device("cuda", 0)), {}
    for name in recipes:
        keys = [f"experiment={name}", "model.kernels=plain", "train.compile=false"]
        size = load(keys).train.micro_batch_size
        config = load([*keys, f"train.batch_size={size}", "train.cuda_graphs=true"])
        with torch.device("meta"):
            module = initial.initial_model(config, range(1000), with_weights=False)
        module.to_empty(device="cuda")
        step = build.train_step(config, module, build.check(config, 1), world)
        (steps := choice.Steps(step, world)).prepare()
        with step.model.evaluating(), step.precision.autocast():
            module(rehearsal.noise_batch(step, seed=0)[0])
        found[name] = torch.cuda.max_memory_reserved() / 2**30
        del module, step, steps
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return found


def test_the_recipes_micro_batches_fill_more_than_half_of_a_40_gb_card_and_fit():
    recipes = ["imagenet_tiny", "imagenet_small", "imagenet_base", "cifar100_base", "finetune_384"]
    recipes += ["imagenet_v2_tiny", "imagenet_v2_small", "imagenet_v2_base"]
    found = nullgpu.run(_gibibytes, recipes, zero_reads=True)
    assert {name: size for name, size in found.items() if not 20 < size < 36} == {}


class _Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        self.seen.append((record.levelname, record.getMessage()))


def _decisions():
    choice.log.setLevel(logging.INFO)
    choice.log.addHandler(messages := _Messages())
    for ordinary, replayed in [((8, 20), 21), ((8, 9), 13), ((8, 9), 5)]:
        rehearsal.time_ordinary = lambda _, t=ordinary: rehearsal.Times(t[0] / 1e3, t[1] / 1e3)
        rehearsal.time_captured = lambda _, t=replayed: rehearsal.Times(0, t / 1e3)
        _steps().prepare()
    # The null GPU refuses a sync inside a capture, as a card does.
    steps, clip = _steps(), type(_steps().step).clip
    type(steps.step).clip = lambda step: torch.cuda.synchronize() or clip(step)
    steps.prepare()
    steps(0, 1e-3, *rehearsal.noise_batch(steps.step, seed=0))
    return messages.seen, torch.cuda.current_stream() == torch.cuda.default_stream()


def test_auto_captures_only_where_that_is_faster_and_outlives_a_failed_capture():
    (*decided, (level, failed)), on_default_stream = nullgpu.run(_decisions, zero_reads=True)
    assert decided == [
        ("INFO", "No CUDA graphs: the host needs 12.0 ms a step, the GPU 20.0 ms."),
        ("INFO", "No CUDA graphs: a replay takes 13.0 ms, an ordinary step 12.0 ms."),
        ("INFO", "CUDA graphs: the whole step, captured"),
    ]
    assert (level, on_default_stream) == ("WARNING", True)
    assert failed.startswith("No CUDA graphs: capturing failed")


def _simmim(folder):
    """What a V2's replayed steps, with their masks, do on the device."""
    torch.backends.cudnn.enabled = False
    nullgpu.without_kernels()
    keys = *RUN, *QUICK, "task=simmim", "model.version=2", "train.cuda_graphs=true"
    assert dispatch.main(["train", *keys, f"run.dir={folder}"]) == 0
    config = load(keys)
    with join() as world:
        task, layout = tasks.of_config(config), build.check(config, 1)
        tasks.set_up_for(task, config, (), {}, world.device)
        step = build.train_step(config, initial.initial_model(config, ()), layout, world, task)
        (steps := choice.Steps(step, world)).prepare()
        images, labels = rehearsal.noise_batch(step, 0)
        before = Counters.read()
        steps(1, 1e-3, *step.with_targets(1, images, labels))
        return steps.captured is not None, (Counters.read() - before).syncs


def test_simmim_is_captured_and_its_masks_wait_for_nothing(tmp_path):
    assert nullgpu.run(_simmim, tmp_path, zero_reads=True, true_flags=True) == (True, 0)
    assert "CUDA graphs: the whole step, captured" in (tmp_path / "train.log").read_text()
