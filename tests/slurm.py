"""A real Slurm with two nodes on loopback, each with a host name in a namespace of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.jobs import wait_until

HOSTS = "127.0.0.1 localhost {host}\n127.0.0.2 node1\n127.0.0.3 node2\n"
UNSHARE = "unshare", "--uts", "--mount"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
JobRequeue=0
KillWait=60
NodeName=node1 NodeAddr=127.0.0.2 CPUs=2 RealMemory=8000
NodeName=node2 NodeAddr=127.0.0.3 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def queue(*flags):
    """Each job's id, by the name of its working directory."""
    lines = run("squeue", "--noheader", "--format=%A %Z", *flags).splitlines()
    return [(Path(line.split(" ", 1)[1]).name, line.split(" ", 1)[0]) for line in lines]


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def _nodes_are_idle():
    done = subprocess.run(["sinfo", "-h", "-N", "-o", "%t"], capture_output=True, text=True)
    return set(done.stdout.split()) == {"idle"}


@contextmanager
def cluster():
    path = f"{os.environ['PATH']}:/usr/sbin"
    daemons = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd")}
    if not all(daemons.values()) or subprocess.run([*UNSHARE, "true"]).returncode:
        assert not os.environ.get("REQUIRE_SLURM")
        pytest.skip("needs Slurm, munge, and permission to make namespaces")
    with ExitStack() as stack:
        # pytest's own folders are too deep for the path of a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        keys = {"folder": folder, "user": getpass.getuser(), "ports": _free_ports(2)}
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, **keys))
        (folder / "hosts").write_text(HOSTS.format(host=host))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        start(
            daemons["munged"], "--foreground", "--force", f"--socket={folder}/munge.socket", *files
        )
        wait_until((folder / "munge.socket").exists)
        start(daemons["slurmctld"], "-D")
        for node in "node1", "node2":
            enter = f"mount --bind hosts /etc/hosts && hostname {node}"
            start(*UNSHARE, "sh", "-c", f"{enter} && exec {daemons['slurmd']} -D")
        wait_until(_nodes_are_idle)
        # The daemons have bound their addresses. srun must listen where its connections come from.
        (folder / "hosts").write_text(f"127.0.0.1 localhost {host} node1 node2\n")
        try:
            yield
        finally:
            run("scancel", f"--user={keys['user']}")
            wait_until(lambda: not queue())
