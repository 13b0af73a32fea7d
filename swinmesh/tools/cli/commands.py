"""The commands: what each is for."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    example: str
    on_ranks: bool = False
    """Whether `nproc` runs it under torchrun."""


COMMANDS = {
    "train": Command(
        "train; run again with the same run.dir, it resumes",
        "experiment=cifar10_micro nproc=2 run.dir=runs/cifar",
        on_ranks=True,
    ),
    "eval": Command(
        "score checkpoint= on the validation split",
        "checkpoint=runs/cifar",
        on_ranks=True,
    ),
    "sweep": Command(
        "one training run per combination of comma-separated values, and a report",
        "experiment=cifar10_micro mixup.enabled=true,false seed=0,1,2 run.dir=runs/ablation",
    ),
    "report": Command(
        "a sweep's tables and plots for any run directories, by the keys that differ",
        "runs/cifar runs/cifar-fast run.dir=runs/compared",
    ),
    "align": Command(
        "train beside timm from the same weights and batches, and show where they part",
        "model=micro train.max_steps=20 train.precision=fp64",
        on_ranks=True,
    ),
    "plan": Command(
        "memory and traffic of a layout, or the layouts that fit plan.memory_gib; needs no devices",
        "model=base world_size=64 parallel.tp=2 train.batch_size=1024",
    ),
    "bench": Command(
        "speed and memory beside timm and torchvision",
        "model=tiny",
    ),
    "check-data": Command(
        "read a dataset, and report what is in it and what is wrong",
        "data=folder data.root=photos",
    ),
    "predict": Command(
        "classify images= (a file or a folder) with checkpoint=",
        "checkpoint=runs/cifar images=photos",
    ),
    "export": Command(
        "write checkpoint= to out= in format=",
        "checkpoint=runs/cifar format=timm out=swin.safetensors",
    ),
    "doctor": Command("check this machine's devices, loaders, kernels and layouts", ""),
}
