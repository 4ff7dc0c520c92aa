"""Groups and collective operators. The functions that do not begin with `test` run in each rank."""

import ctypes
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import harness
import ml_dtypes
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
import ranks
from harness import F32, MICROSOFT, assert_close, node, tensor
from onnxruntime_ep_mlx import distributed

from onnx import TensorProto, helper

DOMAIN = "mlx.distributed"
TYPES = [*map(np.dtype, "?bBhHiIlLefd"), np.dtype(ml_dtypes.bfloat16)]


def ours(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain=DOMAIN, **attributes)


def session(nodes, feeds, outputs="y", constants=None, **options):
    proto = harness.model(nodes, feeds, outputs, constants)
    proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return harness.session(proto, optimize=True, **options)


def drawn(size, shape, dtype=F32):
    """Every rank's array. Integers span their type; floats are whole, so their sums are exact."""
    random, dtype = harness.seeded(f"{shape} {dtype}"), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (size, *shape), dtype)
    return random.integers(
        -1 if dtype.kind == "b" else -40, 1 if dtype.kind == "b" else 40, (size, *shape)
    ).astype(dtype)


def same(actual, expected):
    assert_close(actual, np.asarray(expected), 0)


def check_collectives(group, every):
    x, total = every[group.rank], every.sum(0, every.dtype)
    same(group.all_sum(x), total)
    same(group.all_max(x), every.max(0))
    same(group.all_min(x), every.min(0))
    same(group.all_gather(x), np.concatenate(every) if x.ndim else every)
    if x.ndim:
        same(group.sum_scatter(x), np.split(total, group.size)[group.rank])


def check_arrays(group):
    for dtype in TYPES:
        every = drawn(group.size, (6, 23), dtype)
        same(group.all_sum(every[group.rank]), every.sum(0, dtype))
        same(group.all_max(every[group.rank]), every.max(0))
    for shape in [(), (0, 2)]:
        check_collectives(group, drawn(group.size, shape))
    check_collectives(group, drawn(group.size, (5, 6)).swapaxes(1, 2))
    check_collectives(group, np.where(np.eye(group.size, 6), np.nan, 1.0))
    pieces = drawn(group.size, (6, 180_001), np.int64)
    assert np.array_equal(
        group.sum_scatter(pieces[group.rank]), np.split(pieces.sum(0), group.size)[group.rank]
    )
    assert np.array_equal(group.all_gather(pieces[group.rank]), np.concatenate(pieces))
    for (source, to), dtype in zip(itertools.permutations(range(group.size), 2), TYPES[1::2], strict=False):
        x = drawn(1, (3, 2), dtype)
        if group.rank == source:
            group.send(x, to)
            group.send(x[0], to)
        if group.rank == to:
            same(group.recv(x.shape, dtype, source), x)
            same(group.recv_like(x[0], source), x[0])
    with pytest.raises(RuntimeError, match="no other rank"):
        group.send(1, group.size)
    with pytest.raises(ValueError, match="divides"):
        group.sum_scatter(np.ones(7 if group.size > 1 else ()))


def check_split(group, backend):
    if backend == "ring":
        with pytest.raises(RuntimeError, match="ring back end cannot split"):
            group.split(0, 0)
        return
    part = group.split(group.rank // 2, group.size - group.rank)
    members = [rank for rank in reversed(range(group.size)) if rank // 2 == group.rank // 2]
    assert (part.rank, part.size) == (members.index(group.rank), len(members))
    assert part.all_gather(group.rank).tolist() == members


def check_operators(group):
    rank, size = group.rank, group.size
    cases = [drawn(size, (6 * n, 4)) for n in (1, 2, 0)]
    nodes = [ours(op, "x", op) for op in ("AllSum", "AllMax", "AllMin", "AllGather", "SumScatter")]
    nodes += [
        node("AllReduce", "x", "reduced", domain=MICROSOFT),
        node("AllGather", "x", "beside", domain=MICROSOFT, group_size=size),
        node("AllToAll", "x", "dealt", domain=MICROSOFT, group_size=size),
    ]
    model = session(nodes, [{"x": every[0]} for every in cases], " ".join(n.output[0] for n in nodes))
    assert harness.partitions(model) == 1
    for every in [*cases, cases[0]]:
        total = every.sum(0)
        expected = [total, every.max(0), every.min(0), np.concatenate(every), np.split(total, size)[rank]]
        expected += [total, np.concatenate(every, 1), np.concatenate(np.split(every, size, 1)[rank])]
        for actual, wanted in zip(model.run(None, {"x": every[rank]}), expected, strict=True):
            same(actual, wanted)


def check_messages(group):
    """Equal sends are not merged, and those whose output nothing uses still run."""
    every, left, right = (
        drawn(group.size, (2, 3), np.int64),
        (group.rank - 1) % group.size,
        (group.rank + 1) % group.size,
    )
    nodes = [
        ours("Send", "x", "unused", to=right),
        ours("Send", "x", "sent", to=right),
        ours("Recv", "", "first", source=left, shape=[2, 3], dtype=TensorProto.INT64),
        ours("RecvLike", "x", "second", source=left),
        node("Add", "first second", "y"),
    ]
    if group.rank % 2:  # a send may wait for its receiver
        nodes[:4] = nodes[2:4] + nodes[:2]
    feed = {"x": every[group.rank]}
    both, sent = session(nodes, [feed], "y sent").run(None, feed)
    same(both, every[left] * 2)
    same(sent, feed["x"])


def check_order(group):
    """Ranks whose graphs differ pair their calls as the files list them, across partitions too."""
    feed = {"x": np.ones(2, F32)}
    for via_text in (False, True):
        nodes = []
        for i in range(3):
            detour = [
                node("Cast", f"m{i}", f"t{i}", to=TensorProto.STRING),
                node("Cast", f"t{i}", f"s{i}", to=1),
            ]
            is_late = via_text and i == group.rank
            nodes += [node("Mul", f"x c{i}", f"m{i}"), *(detour if is_late else [])]
            nodes.append(ours("AllSum", f"s{i}" if is_late else f"m{i}", f"y{i}"))
        order = np.roll(range(3), group.rank)
        nodes.append(ours("AllSum", "c0", "unused"))
        nodes += [node("Abs", f"y{i}", f"z{i}") for i in order]
        nodes.append(node("Concat", " ".join(f"z{i}" for i in order), "y", axis=0))
        constants = {f"c{i}": F32(i + 2) for i in range(3)}
        (y,) = session(nodes, [feed], constants=constants, fallback=via_text).run(None, feed)
        same(y, np.repeat(order + 2, 2).astype(F32) * group.size)


def check_unused_runs(group):
    feed = {"x": np.ones(2, F32)}
    if group.rank:
        same(group.all_sum(F32(1)), F32(group.size + 4))
    else:
        session([ours("AllSum", "c", "unused"), node("Neg", "x", "y")], [feed], "y", {"c": F32(5)}).run(
            None, feed
        )


def check_loop(group):
    body = harness.graph(
        [ours("AllSum", "v", "total"), node("Identity", "go", "again")],
        [tensor("i", np.int64, []), tensor("go", bool, []), tensor("v", F32, [2])],
        [tensor("again", bool, []), tensor("total", F32, [2])],
    )
    feed = {"n": np.array(0), "x": np.ones(2, F32)}
    model = session([node("Loop", "n _ x", "y", body=body)], [feed])
    for trips in (3, 0, 9):
        same(model.run(None, {**feed, "n": np.array(trips)})[0], feed["x"] * group.size**trips)


def check_other_sizes(group):
    feed = {"x": np.ones(2, F32)}
    with pytest.raises(Exception, match=f"needs 5 ranks, but there (is|are) {group.size}"):
        session([ours("AllSum", "x", "y", group_size=5)], [feed])
    with pytest.raises(Exception, match=f"is for rank 7, but this is rank {group.rank}"):
        session([ours("AllSum", "x", "y", rank=7)], [feed]).run(None, feed)


def everything(backend, size):
    distributed.set_timeout(100)
    assert distributed.is_available(backend)
    group = distributed.init(strict=True)
    assert (group.size, distributed.init(backend).rank) == (size, group.rank)
    check_arrays(group)
    check_split(group, backend)
    for check in (
        check_operators,
        *[check_messages] * (size > 1),
        check_order,
        check_unused_runs,
        check_loop,
        check_other_sizes,
    ):
        check(group)


@pytest.mark.parametrize(
    ("backend", "size"), [("ring", 2), ("ring", 3), ("mpi", 2), ("mpi", 3), ("nccl", 1), ("nccl", 2)]
)
def test_every_operation_matches_numpy(backend, size):
    ranks.LAUNCHERS[backend](size, everything, backend, size)


def lose_last_rank(stalls):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in a C program; Python ignores it
    feed = {"x": np.ones(1 << 18, F32)}
    model = session([ours("AllSum", "x", "y")], [feed])
    assert model.run(None, feed)[0][0] > 1
    group = distributed.init()
    group.all_sum(0)
    if group.rank == group.size - 1:
        time.sleep(ranks.SECONDS if stalls else 0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.set_timeout(1)
    cause = "no answer in 1 s" if stalls else "(peer was lost|no answer in 1 s|NCCL: )"
    for _ in range(4):
        with pytest.raises(Exception, match=f"AllSum.*the group is dead: .*{cause}"):
            model.run(None, feed)
    with pytest.raises(RuntimeError, match="the group is dead"):
        group.all_max(1)
    harness.check([node("Neg", "x", "y")], [feed])


@pytest.mark.parametrize(
    ("backend", "size", "stalls"),
    [("ring", 3, False), ("ring", 2, True), ("nccl", 2, False), ("nccl", 2, True)],
)
def test_the_others_outlive_a_rank_in_silence(backend, size, stalls, capfd):
    codes = [0] * (size - 1) + [None if stalls else -signal.SIGKILL]
    ranks.LAUNCHERS[backend](size, lose_last_rank, stalls, codes=codes)
    assert capfd.readouterr() == ("", "")


def terminate_a_wait():
    group, feed, options = distributed.init(), {"x": np.ones(2, F32)}, ort.RunOptions()
    model = session([ours("AllSum", "x", "y")], [feed])
    model.run(None, feed)
    if group.rank:
        signal.pause()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        model.run(None, feed, options)


def test_terminate_ends_the_wait_for_a_stalled_rank():
    ranks.on_ring(2, terminate_a_wait, codes=[0, None])


def outlive_on_mpi(folder):
    lose_last_rank(stalls=False)
    Path(folder, str(os.getpid())).touch()


def test_the_others_outlive_a_rank_if_mpirun_lets_them(tmp_path):
    ranks.on_mpi(3, outlive_on_mpi, str(tmp_path), flags=["--enable-recovery"])
    assert len(list(tmp_path.iterdir())) == 2


def share_a_gpu():
    with pytest.raises(RuntimeError, match=r"joining 2 ranks.*NCCL: .*Duplicate GPU"):
        distributed.init()
    harness.check([node("Neg", "x", "y")], [{"x": np.ones(2, F32)}])


def test_an_error_of_nccl_leaves_the_process_alive(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    ranks.on_nccl(2, share_a_gpu, as_hosts=False)


def disagree():
    group = distributed.init()
    with pytest.raises(
        RuntimeError, match=rf"out of step.*rank {1 - group.rank} calls all_sum on {4 - group.rank} "
    ):
        group.all_sum(np.ones(3 + group.rank))


@pytest.mark.parametrize("backend", ["ring", "nccl"])
def test_ranks_that_disagree_get_an_error(backend):
    ranks.LAUNCHERS[backend](2, disagree)


def skip_a_sum():
    group, feed = distributed.init(), {"x": np.ones(2, F32)}
    with pytest.raises(Exception, match=rf"out of step.* with tag {1 - group.rank}, and this one"):
        session([ours("AllSum", "x", "y", tag=group.rank)], [feed]).run(None, feed)


def test_sums_that_differ_only_in_their_tags_do_not_pair():
    ranks.on_ring(2, skip_a_sum)


def send_across():
    group = distributed.init()
    with pytest.raises(RuntimeError, match="links neighbours only"):
        group.send(1, (group.rank + 2) % 4)
    assert group.all_sum(group.rank) == 6


def test_a_refused_send_leaves_the_ring_alive():
    ranks.on_ring(4, send_across)


def share_mpi():
    mpi = ctypes.CDLL(os.environ["MLX_MPI_LIBNAME"], ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == 0
    with pytest.raises(RuntimeError, match="another library has initialized MPI"):
        distributed.init()
    mpi.MPI_Finalize()


def test_mpi_is_not_initialized_twice():
    ranks.on_mpi(2, share_mpi)


def sockets():
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return {link for link in links if "socket:" in link}


def wait_alone():
    feed = {"x": np.ones(2, F32)}
    harness.check([node("Neg", "x", "y")], [feed])
    before = sockets()
    assert distributed.is_available("ring")
    with pytest.raises(Exception, match="needs 3 ranks, but there are 2"):
        session([ours("AllSum", "x", "y", group_size=3)], [feed])
    assert sockets() == before
    os.environ["ONNXRUNTIME_EP_MLX_DISTRIBUTED_TIMEOUT"] = "soon"
    with pytest.raises(RuntimeError, match="'soon', but must be seconds"):
        distributed.init()
    os.environ["ONNXRUNTIME_EP_MLX_DISTRIBUTED_TIMEOUT"] = " 0.5 "
    with pytest.raises(RuntimeError, match=r"joining 2 ranks.*no answer in 0\.5 s"):
        distributed.init()
    assert sockets() > before


def test_nothing_listens_unasked_and_joining_has_a_time_limit():
    ranks.on_ring(2, wait_alone, codes=[0])


def without_a_launcher():
    feed = {"x": np.ones(2, F32)}
    with pytest.raises(Exception, match=r"needs 2 ranks, but there is 1: .*mpirun"):
        session([ours("AllSum", "x", "y", group_size=2)], [feed])
    model = session([node("AllReduce", "x", "y", domain=MICROSOFT)], [feed], fallback=True, device="auto")
    with pytest.raises(Exception, match="needs a group"):
        model.run(None, feed)
    with pytest.raises(RuntimeError, match="is no rank"):
        distributed.init(strict=True)
    group = distributed.init()
    assert (group.rank, group.size, group.split(3).size) == (0, 1, 1)
    check_collectives(group, drawn(1, (2, 3)))
    same(model.run(None, feed)[0], feed["x"])


def test_a_process_is_alone_only_by_choice():
    result = harness.run_python("import test_distributed as t; t.without_a_launcher()")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("hosts", "rank", "message"),
    [
        ("[]", "0", "list of addresses for each rank"),
        ('["127.0.0.1:1", "127.0.0.1:2"]', "0", "list of addresses for each rank"),
        ('[["127.0.0.1:1"], []]', "0", "list of addresses for each rank"),
        ('[["127.0.0.1:1"], ["127.0.0.1:2"]]', "2", "lists ranks 0 to 1"),
        ('[["127.0.0.1:1"], ["127.0.0.1:2"]]', "-1", "whole number from 0"),
        ('[["127.0.0.1:1"], ["127.0.0.1:2"]]', "", "MLX_RANK is not set"),
        (None, "0", "No such file"),
    ],
)
def test_a_bad_launch_is_named(hosts, rank, message, tmp_path, monkeypatch):
    if hosts:
        (tmp_path / "hosts").write_text(hosts)
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    monkeypatch.setenv("MLX_RANK", rank)
    with pytest.raises(RuntimeError, match=message):
        distributed.init()


NCCL = {"NCCL_HOST_IP": "127.0.0.1", "NCCL_PORT": "1", "MLX_WORLD_SIZE": "2", "MLX_RANK": "0"}
JACCL = {"MLX_IBV_DEVICES": "devices", "MLX_JACCL_COORDINATOR": "127.0.0.1:1", "MLX_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (NCCL | {"NCCL_PORT": "70000"}, "NCCL_PORT is 70000"),
        (NCCL | {"MLX_WORLD_SIZE": ""}, "MLX_WORLD_SIZE is not set"),
        (NCCL | {"MLX_RANK": "2"}, "lists ranks 0 to 1"),
        (JACCL | {"MLX_JACCL_COORDINATOR": ""}, "MLX_JACCL_COORDINATOR is not"),
        (JACCL | {"MLX_RANK": "2"}, "lists ranks 0 to 1"),
        (JACCL, "jaccl back end needs macOS 26.2"),
        *[(NCCL, "nccl back end needs an NVIDIA GPU")] * (not mlx_ep.cuda_is_available()),
    ],
)
def test_a_bad_launch_of_nccl_or_jaccl_is_named(variables, message, tmp_path, monkeypatch):
    (tmp_path / "devices").write_text('[[null, "rdma_en2"], [["rdma_en2", "rdma_en3"], null]]')
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=message):
        distributed.init()


def test_what_is_lacking_is_refused_by_name():
    assert distributed.is_available("nccl") == mlx_ep.cuda_is_available()
    for backend in ("jaccl", "gloo"):
        assert not distributed.is_available(backend)
        with pytest.raises(RuntimeError, match=backend):
            distributed.init(backend, strict=True)
    with pytest.raises(RuntimeError, match="above 0"):
        distributed.set_timeout(0)
    feed = {"x": np.ones(2, F32)}
    with pytest.raises(Exception, match="only the MLX provider runs Send"):
        session([ours("Send", "x", "y")], [feed], fallback=True)
    with pytest.raises(Exception, match="Recv"):
        session([ours("Recv", "", "y", source=0)], [feed])
