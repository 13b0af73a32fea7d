"""`swinmesh train`"""

import logging
import shlex
from contextlib import ExitStack, closing
from pathlib import Path

import yaml

from swinmesh.checkpoint_format import Checkpoint, saved
from swinmesh.configs.schema import Config
from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.data.loading.loaders import choose_loader
from swinmesh.engine import run_dir
from swinmesh.engine.evaluation import Score
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.hooks.checkpoints import Checkpoints
from swinmesh.engine.hooks.ema import Ema
from swinmesh.engine.hooks.history import History
from swinmesh.engine.hooks.profiling import Profile
from swinmesh.engine.hooks.progress import Console, StepRecords
from swinmesh.engine.hooks.validation import Validation
from swinmesh.engine.trainer import Trainer
from swinmesh.errors import UserError
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.world import join
from swinmesh.tools.cli import logs
from swinmesh.tools.cli.launch import UNFINISHED
from swinmesh.tools.wiring import build, resume

log = logging.getLogger(__name__)


def preflight(config: Config, ranks: int) -> Layout:
    """The checks that can be made before any rank starts."""
    if config.checkpoint is not None:
        raise UserError(
            "train does not read checkpoint=. To resume, give the same run.dir; "
            f"to start from these weights, use model.weights={config.checkpoint}."
        )
    return build.check(config, ranks)


def run(config: Config) -> int:
    folder = Path(config.run.dir)
    with join() as world, ExitStack() as stack:
        transcript = stack.enter_context(logs.Transcript()) if world.is_main else None
        layout = preflight(config, world.size)
        own_hooks = build.user_hooks(config)
        dataset = open_dataset(config.data, seed=config.seed)
        feed = stack.enter_context(closing(build.train_feed(config, dataset, layout, world)))
        whole = sample = stack.enter_context(
            closing(build.eval_feed(config, dataset, layout, world))
        )
        limit = (config.train.eval_batches or len(dataset.val)) * config.train.batch_size
        if limit < len(dataset.val):
            sample = build.eval_feed(config, dataset, layout, world, limit)
            stack.callback(sample.close)

        stack.enter_context(run_dir.claim(folder, world))
        start = world.on_main(lambda: resume.find_start(config, dataset, world.device))
        module = build.initial_model(
            config, dataset.classes, with_weights=start is None, held_out=dataset.held_out
        )
        step = build.train_step(config, module, layout, world)

        ema = Ema(config.ema.decay) if config.ema.enabled else None
        validation = Validation(whole, sample, ema, resume.scoring_basis(config, dataset))
        info = resume.describe(config, dataset, world.device)
        hooks: dict[str, Hook | None] = {
            "history": History(folder, config.data.mean, config.data.std),
            "console": Console(),
            "ema": ema,
            "profile": Profile(folder / "profile") if config.train.profile else None,
            **own_hooks,
            "steps": StepRecords(),
            "validation": validation,
            "checkpoints": Checkpoints(folder, info, lambda: validation.best_step),
        }
        schedule = build.schedule(config, feed.steps_per_epoch)
        active = {name: hook for name, hook in hooks.items() if hook is not None}
        trainer = Trainer(step, schedule, feed.steps_per_epoch, world, active)
        if start is not None:
            trainer.restore(Checkpoint(start))
        if trainer.step > trainer.length:
            raise UserError(
                f"The run in {folder} has done {trainer.step} steps, more than the "
                f"{trainer.length} now asked for. Raise train.epochs or train.max_steps."
            )

        if transcript:
            run_dir.write_file(
                folder / "config.yaml", yaml.safe_dump(info["config"], sort_keys=False)
            )
            if not trainer.finished:
                (folder / "result.json").unlink(missing_ok=True)
            transcript.write_to(folder / "train.log")
            _introduce(config, dataset, trainer)
        trainer.run(feed.batches)

        complete = trainer.finished and validation.result.get("step") == trainer.step
        if complete:
            world.on_main(lambda: _conclude(folder, validation))
        else:
            how = "again" if trainer.interrupted else "again without train.stop_at"
            log.info(
                f"Stopped after step {trainer.step} of {trainer.length}, saved in {folder}. "
                f"Run the command {how} to go on."
            )
        return UNFINISHED if trainer.interrupted and not complete else 0


def _introduce(config: Config, dataset: Dataset, trainer: Trainer) -> None:
    device, (height, width) = trainer.world.device, config.data.size
    count = sum(parameter.numel() for parameter in trainer.model.parameters.values())
    log.info(f"Run: {config.run.dir}")
    log.info(f"Model: {config.model.name}, {count / 1e6:.2f} M parameters, {height} x {width} px")
    log.info(f"Data: {dataset}")
    log.info("Loader: {} ({})".format(*choose_loader(config.data.loader, device)))
    log.info(
        f"Layout: {trainer.model.layout} on {device.type}, {trainer.train_step.precision.name}, "
        f"{'compiled' if build.compiles(config, device) else 'eager'}, "
        f"kernels {config.model.kernels}"
    )
    log.info(
        f"Length: {trainer.length:,} steps of {config.train.batch_size} images, "
        f"{trainer.epoch_steps:,} to an epoch, {trainer.schedule.warmup:,} of warm-up"
    )
    if trainer.step:
        again = "The run has already finished, at" if trainer.finished else "Resuming after"
        log.info(f"{again} step {trainer.step}.")


def _conclude(folder: Path, validation: Validation) -> None:
    score = Score(*(validation.result[field] for field in Score._fields))
    if not validation.result["loss"] < float("inf") and not score.top5:
        raise UserError(
            f"The trained model's outputs are not finite, so it has no score. {folder} keeps "
            f"{len(saved(folder))} checkpoints. Try a lower optim.lr or a longer warm-up."
        )
    run_dir.write_file(folder / "result.json", run_dir.to_json(validation.result, indent=2))
    place = shlex.quote(str(folder))
    log.info(
        f"Finished: {score}\n"
        f"The results are in {folder}: result.json, metrics.jsonl and checkpoints/. Next, try:\n"
        f"  swinmesh eval checkpoint={place}\n"
        f"  tensorboard --logdir {place}"
    )
