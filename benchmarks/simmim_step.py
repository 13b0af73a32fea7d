"""A SimMIM training step's speed and memory, beside transformers'.

python -m benchmarks.simmim_step experiment=simmim_base bench.batch_size=8 train.precision=fp32

It takes the keys of `swinmesh bench`. Both sides get the same images and masks.
"""

import sys
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from swinmesh import create_model
from swinmesh.configs.compose import load
from swinmesh.engine import SimMIM
from swinmesh.engine.tasks.base import Draw
from swinmesh.run import tasks
from swinmesh.runtime.world import join
from swinmesh.swin.model import Swin
from swinmesh.tools.bench import timing
from swinmesh.tools.bench.contenders import OURS, Setup, Step, label


class MaskedStep(Step):
    def __init__(self, model: nn.Module, setup: Setup, task: SimMIM) -> None:
        super().__init__(model, setup)
        self.task, draw = task, Draw(range(len(self.images)))
        self.hidden = task.draw_targets(self.targets, self.images, draw)

    def forward(self, *masks: Any) -> Tensor:
        with self.precision.autocast():
            if not isinstance(self.model, Swin):
                return self.model(self.images, self.hidden.flatten(1).bool()).loss
            outputs = self.model(self.images, *masks, hidden=self.hidden)
        return self.task.loss(outputs.to(self.images.dtype), self.hidden, self.images).mean()


def in_transformers(setup: Setup, compiled: bool) -> nn.Module:
    size = setup.config.model
    config = (transformers.SwinConfig if size.version == 1 else transformers.Swinv2Config)(
        image_size=setup.config.data.size[0],
        patch_size=size.patch,
        num_channels=size.in_chans,
        embed_dim=size.width,
        depths=list(size.depths),
        num_heads=list(size.heads),
        window_size=size.window,
        drop_path_rate=size.drop_path,
        encoder_stride=size.stride,
    )
    model = transformers.AutoModelForMaskedImageModeling.from_config(config)
    if compiled:
        model.compile()
    return model.to(setup.device).train()


def main() -> None:
    config = load(["task=simmim", *sys.argv[1:]])
    with join() as world:
        setup, task = Setup(config, world.device), SimMIM(norm_window=0)
        tasks.set_up_for(task, config, (), {}, world.device)
        ours = create_model(config.model, image_size=config.data.size).to(world.device)
        forms = (False, True) if config.bench.compile else (False,)
        peers = {label("transformers", form): in_transformers(setup, form) for form in forms}
        step = partial(MaskedStep, setup=setup, task=task)
        steps = {name: step(model) for name, model in ({OURS: ours} | peers).items()}
        timing.warm_up(steps)
        times = timing.race(steps, config.bench.rounds, world)
        rows = timing.compare(times, setup.batch_size, peers)
        print(f"{config.model.name}, batch {setup.batch_size}, {setup.precision.name}")
        timing.show(
            [row | steps[row["name"]].memory() for row in rows], timing.SPEED + timing.MEMORY
        )


if __name__ == "__main__":
    main()
