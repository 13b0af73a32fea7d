"""Worker processes for both loaders.

A worker is a fresh interpreter that imports neither torch nor the user's script, so it starts fast,
stays small, and is safe to start after CUDA and threads. Arrays cross in anonymous shared memory,
which no kill can leave behind. One thread of the main process talks to each worker.
"""

import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import IO, Any

from swinmesh.errors import UserError

_STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
_ALIGNMENT = 64
_FINISHED_AHEAD = 2
"""A finished batch may be in a GPU's memory, so their number does not grow with the workers'."""


class Workers:
    """Computes `finish(job(task))`: `job` in a worker, and `finish` in a thread, task by task.

    Workers start when they are first needed. With `count` 0, the caller's thread does it all.
    """

    def __init__(self, job: Callable[[Any], Any], finish: Callable[[Any], Any], count: int) -> None:
        self._job, self._finish, self._count = job, finish, count
        self._children: list[tuple[subprocess.Popen, socket.socket]] = []
        self._threads = ThreadPoolExecutor(max(count, 1), "swinmesh-loader")
        self._finisher = ThreadPoolExecutor(1, "swinmesh-finisher")
        self._own = threading.local()
        self._starting = threading.Lock()
        self._packed_job: IO[bytes] | None = None
        self._end_children = weakref.finalize(self, _end, self._children)

    def map(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """The results in order, computed a few tasks ahead."""
        if not self._count:
            yield from (self._finish(self._job(task)) for task in tasks)
            return
        jobs = _ahead((self._threads.submit(self._run, task) for task in tasks), self._count - 1)
        finishing = (self._finisher.submit(lambda j: self._finish(j.result()), job) for job in jobs)
        with closing(jobs), closing(_ahead(finishing, _FINISHED_AHEAD)) as results:
            for result in results:
                yield result.result()

    def close(self) -> None:
        with self._starting:
            self._end_children()
        self._threads.shutdown(cancel_futures=True)
        self._finisher.shutdown(cancel_futures=True)
        for _, channel in self._children:
            channel.close()
        if self._packed_job:
            self._packed_job.close()

    def _run(self, task: Any) -> Any:
        try:
            if not hasattr(self._own, "channel"):
                self._start()
            _send(self._own.channel, task)
            result = _receive(self._own.channel)
        except (EOFError, ConnectionError):
            raise UserError(
                f"A loader worker ended with status {self._own.process.wait()}. If the system "
                "killed it (-9), memory ran out: lower data.workers or data.max_pixels."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self) -> None:
        # A child inherits this thread's mask, so no stop signal reaches it even while it starts.
        # The main process takes those signals, ends its step and then closes the workers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        with self._starting:
            if not self._end_children.alive:
                raise RuntimeError("The loader is closed.")
            self._packed_job = self._packed_job or _pack(self._job)
            self._own.channel, theirs = socket.socketpair()
            self._own.channel.settimeout(None)
            theirs.settimeout(None)
            inherited = theirs.fileno(), self._packed_job.fileno()
            serve = f"from {__name__} import serve; serve({os.getpid()}, *{inherited})"
            with theirs:
                self._own.process = subprocess.Popen(
                    [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {serve}"]
                    + [str(entry) for entry in sys.path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=inherited,
                    env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                )
            self._children.append((self._own.process, self._own.channel))


def _ahead(futures: Iterator[Future], count: int) -> Generator[Future, None, None]:
    """Yield each once `count` more are submitted; those are cancelled if nobody takes them."""
    pending: deque[Future] = deque()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) > count:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for future in pending:
            future.cancel()


def _end(children: list[tuple[subprocess.Popen, socket.socket]]) -> None:
    for process, _ in children:
        process.kill()
    for process, _ in children:
        process.wait()


def serve(parent: int, channel_fd: int, job_fd: int) -> None:
    """A worker's life."""
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    job = _unpack(job_fd)
    with socket.socket(fileno=channel_fd) as channel:
        try:
            while True:
                _send(channel, _attempt(job, _receive(channel)))
        except (EOFError, ConnectionError):
            return


def _attempt(job: Callable[[Any], Any], task: Any) -> Any:
    try:
        return job(task)
    except UserError as error:
        return error
    except Exception:
        return RuntimeError(f"A loader worker failed.\n{traceback.format_exc()}")


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _send(channel: socket.socket, message: Any) -> None:
    with _pack(message) as file:
        socket.send_fds(channel, [b"."], [file.fileno()])


def _receive(channel: socket.socket) -> Any:
    _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        raise EOFError
    return _unpack(descriptors[0])


def _pack(message: Any) -> IO[bytes]:
    """A nameless file with the message's arrays, then its pickle, then where that starts."""
    if sys.platform == "linux":
        file = os.fdopen(os.memfd_create("swinmesh-loader"), "w+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    spans = []

    def write(buffer: pickle.PickleBuffer) -> None:
        start = file.tell()
        spans.append((start, start + file.write(buffer.raw())))
        file.write(bytes(-file.tell() % _ALIGNMENT))

    body = pickle.dumps(message, protocol=5, buffer_callback=write)
    start = file.tell()
    file.write(pickle.dumps((body, spans)) + start.to_bytes(8))
    file.flush()
    return file


def _unpack(descriptor: int) -> Any:
    """The message, whose arrays are views of the file. It is freed with the last of them."""
    memory = memoryview(mmap.mmap(descriptor, 0))
    os.close(descriptor)
    body, spans = pickle.loads(memory[int.from_bytes(memory[-8:]) : -8])
    return pickle.loads(body, buffers=[memory[start:stop] for start, stop in spans])
