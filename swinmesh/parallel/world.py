"""The processes of one job: who they are, how they agree, and how they end together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from swinmesh import ranks
from swinmesh.errors import UserError, explain
from swinmesh.parallel.alarm import Alarm
from swinmesh.parallel.devices import choose_device
from swinmesh.parallel.rendezvous import attempt_store

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process among its peers. The default is a lone process on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    control: dist.ProcessGroup | None = None
    """A gloo group for decisions on the host, which so never wait for a device."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.control)
        return shared.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. All get its result, or its `UserError`."""
        if self.size == 1:
            return work()
        shared: list[Any] = [None, None]
        if self.is_main:
            try:
                shared[0] = work()
            except Exception as error:
                if (message := explain(error)) is None:
                    raise
                shared[1] = message
        dist.broadcast_object_list(shared, 0, self.control)
        result, message = shared
        if message is not None:
            raise UserError(message)
        return result


def _device() -> torch.device:
    device = choose_device(ranks.local_rank())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def join(*, caller_catches: bool = False) -> Iterator[World]:
    """Join the job that torchrun started, or run alone; a process group that exists is used.

    In a job, an error on any rank is printed once, and ends every rank. With
    `caller_catches`, one that all ranks have is raised instead.
    """
    if dist.is_initialized():
        world = _world(_device())
        yield world
        dist.destroy_process_group(world.control)
        return
    if ranks.size() == 1:
        yield World(device=_device())
        return

    store, rank, size = next(dist.rendezvous("env://"))
    store = attempt_store(store, rank, size)
    # A connection of its own, because a waiting rank blocks the one that the groups use.
    alarm = Alarm(store.clone(), rank)
    try:
        device = _device()
        cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            device_id=device if cuda else None,
        )
        world = _world(device)
        yield world
        world.largest(0)
        alarm.stop()
        world.largest(0)
    except Exception as error:
        if not (caller_catches and alarm.all_have_failed(size)):
            alarm.raise_for(error)
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def host_group() -> dist.ProcessGroup:
    """A new group of all ranks, whose collectives run on the host."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo"))


def _world(device: torch.device) -> World:
    return World(dist.get_rank(), dist.get_world_size(), device, host_group())
