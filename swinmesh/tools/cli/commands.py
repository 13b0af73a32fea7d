"""The commands: what each is for, and which keys it reads."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    example: str
    keys: tuple[str, ...]
    """The sections and single keys that its `--help` lists."""
    on_ranks: bool = False
    """Whether `nproc` runs it under torchrun."""


_RECIPE = ("seed", "model", "data", "augment", "mixup", "optim", "schedule", "train")
_TRAIN = ("run", "nproc", *_RECIPE, "ema", "hooks", "parallel")
_PASS = ("train.batch_size", "train.micro_batch_size", "train.precision")

COMMANDS = {
    "train": Command(
        "train; run again with the same run.dir, it resumes",
        "experiment=cifar10_micro nproc=2 run.dir=runs/cifar",
        _TRAIN,
        on_ranks=True,
    ),
    "eval": Command(
        "score checkpoint= on the validation split",
        "checkpoint=runs/cifar",
        ("checkpoint", "run.dir", "nproc", "eval", "data", "model", *_PASS, "parallel"),
        on_ranks=True,
    ),
    "sweep": Command(
        "one training run per combination of comma-separated values, and a report",
        "experiment=cifar10_micro mixup.enabled=true,false seed=0,1,2 run.dir=runs/ablation",
        ("sweep", *_TRAIN),
    ),
    "align": Command(
        "train beside timm from the same weights and batches, and show where they part",
        "model=micro train.max_steps=20 train.precision=fp64",
        ("align", "run.dir", "nproc", *_RECIPE, "parallel"),
        on_ranks=True,
    ),
    "plan": Command(
        "signatures, memory and traffic of a layout, with no devices",
        "model=base world_size=64 parallel.tp=2 train.batch_size=1024",
        (
            "world_size",
            "plan",
            "parallel",
            "model",
            "data.image_size",
            *_PASS,
            "train.recompute",
            "optim",
        ),
    ),
    "bench": Command(
        "speed and memory beside timm and torchvision",
        "model=tiny",
        (
            "bench",
            "run.dir",
            "model",
            "data",
            "train.precision",
            "train.recompute",
            "train.compile",
        ),
    ),
    "check-data": Command(
        "read a dataset, and report what is in it and what is wrong",
        "data=folder data.root=photos",
        ("run.dir", "seed", "data", "augment", "mixup"),
    ),
    "predict": Command(
        "classify images= (a file or a folder) with checkpoint=",
        "checkpoint=runs/cifar images=photos",
        ("checkpoint", "images", "out", "predict", "eval.ema", "data", *_PASS),
    ),
    "export": Command(
        "write checkpoint= to out= in format=",
        "checkpoint=runs/cifar format=timm out=swin.safetensors",
        ("checkpoint", "out", "format", "eval.ema", "data.image_size"),
    ),
    "doctor": Command("check this machine's devices, loaders, kernels and layouts", "", ()),
}
