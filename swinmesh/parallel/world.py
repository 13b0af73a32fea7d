"""The processes of one job: who they are, how they agree, and how they end together."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from swinmesh.errors import UserError, explain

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
        """Run `work` on rank 0 while the others wait for its result."""
        result: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(result, 0, self.control)
        return result[0]


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"Local rank {index} has no GPU: this host shows {count}. Start at most {count} ranks "
            "on it, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join() -> Iterator[World]:
    """Join the job that torchrun started, or run alone; a process group that exists is used.

    In a job, an error on any rank is printed once, and ends every rank.
    """
    if dist.is_initialized():
        yield _world(_device())
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device=_device())
        return

    store, rank, size = next(dist.rendezvous("env://"))
    # After --max-restarts, the store still holds the keys of the ranks that died.
    store = dist.PrefixStore(f"try {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # A connection of its own, because a waiting rank blocks the one that the groups use.
    alarm = _Alarm(store.clone(), rank)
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
        alarm.finished.set()
        world.largest(0)
    except Exception as error:
        alarm.raise_for(error)
    alarm.thread.join()
    dist.destroy_process_group()


def host_group() -> dist.ProcessGroup:
    """A new group of all ranks, whose collectives run on the host."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo"))


def _world(device: torch.device) -> World:
    return World(dist.get_rank(), dist.get_world_size(), device, host_group())


class _Alarm:
    """Ends this rank when another has failed, even while it is stuck in a collective."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.store, self.rank = store, rank
        self.host = os.environ.get("GROUP_RANK", "0")
        self.finished = threading.Event()
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def _watch(self) -> None:
        while not self.finished.wait(0.5):
            try:
                if not self.store.check(["failure"]):
                    continue
                host, _, message = self.store.get("failure").decode().partition(" ")
            except dist.DistError:
                host, message = "", "The launcher is gone. Run the same command again to resume."
            if host != self.host and os.environ.get("LOCAL_RANK", "0") == "0":
                print(f"Error: {message}", file=sys.stderr)
            self._exit()

    def raise_for(self, error: Exception) -> NoReturn:
        """The first rank to fail prints why, and only then lets the others go."""
        first = True
        with suppress(dist.DistError):
            first = self.store.add("failures", 1) == 1
        if not first:
            time.sleep(10)
        message = explain(error)
        if message is None:
            traceback.print_exception(error)
            message = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
        sys.stdout.flush()
        print(f"Error: {message}", file=sys.stderr, flush=True)
        with suppress(dist.DistError):
            self.store.set("failure", f"{self.host} {message}")
            # Torchrun stops the other hosts' ranks without a word; give them time to pass it on.
            if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
                self.finished.set()
                time.sleep(1)
        self._exit()

    @staticmethod
    def _exit() -> NoReturn:
        # An orderly exit would wait for collectives that the failed rank never joins.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)
