"""Runs a function of a test module as several ranks on 127.0.0.1."""

import contextlib
import ctypes.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import pytest

TESTS = Path(__file__).parent
SECONDS = 300


def _command(function, arguments):
    names = f"runpy.run_path({function.__code__.co_filename!r})"
    return [sys.executable, "-c", f"import runpy; {names}[{function.__name__!r}](*{arguments!r})"]


def _environment(**variables):
    paths = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", **variables}


@contextlib.contextmanager
def hostfile(size):
    """The ports stay bound, so nothing else is given them. MLX can still listen there."""
    with contextlib.ExitStack() as stack:
        hosts = []
        for _ in range(size):
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            hosts.append([f"127.0.0.1:{holder.getsockname()[1]}"])
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hosts.json")
        path.write_text(json.dumps(hosts, indent=1))
        yield str(path)


def _run_ranks(function, arguments, environments, codes):
    with contextlib.ExitStack() as stack:
        ranks = []
        for environment in environments:
            ranks.append(subprocess.Popen(_command(function, arguments), env=environment))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        found = [
            None if code is None else each.wait(SECONDS) for each, code in zip(ranks, codes, strict=True)
        ]
        assert found == codes, f"the ranks ended with {found}"


def on_ring(size, function, *arguments, codes=None):
    """`codes` are the exit codes of the ranks that are started; all are 0 by default.

    A rank whose code is None is killed once the others have ended.
    """
    codes = codes or [0] * size
    with hostfile(size) as path:
        each = [_environment(MLX_HOSTFILE=path, MLX_RANK=str(rank)) for rank in range(len(codes))]
        _run_ranks(function, arguments, each, codes)


def on_nccl(size, function, *arguments, codes=None, as_hosts=True):
    """NCCL lets ranks share a GPU only if they pose as hosts of their own, which talk by sockets."""
    if not harness.ON_GPU:
        pytest.skip("NCCL needs a GPU")
    with hostfile(1) as path:
        host, port = json.loads(Path(path).read_text())[0][0].split(":")
        shared = {"NCCL_HOST_IP": host, "NCCL_PORT": port, "MLX_WORLD_SIZE": str(size)}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
        each = [
            _environment(**shared, MLX_RANK=str(rank), NCCL_HOSTID=f"host{rank * as_hosts}")
            for rank in range(size)
        ]
        _run_ranks(function, arguments, each, codes or [0] * size)


def on_mpi(size, function, *arguments, flags=()):
    if "Open MPI" not in subprocess.getoutput("mpirun --version") or not ctypes.util.find_library("mpi"):
        pytest.skip("install the system's Open MPI")
    launcher = f"mpirun -np {size} --allow-run-as-root --oversubscribe --bind-to none --timeout {SECONDS}"
    local = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
    environment = _environment(MLX_MPI_LIBNAME="libmpi.so.40")
    command = [*launcher.split(), *local.split(), *flags, *_command(function, arguments)]
    assert subprocess.run(command, env=environment).returncode == 0


LAUNCHERS = {"ring": on_ring, "mpi": on_mpi, "nccl": on_nccl}
