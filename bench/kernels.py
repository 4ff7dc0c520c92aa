"""GPU time by kernel for scoreboard rows: `python kernels.py ROW-PATTERN... [--runners mlx,cuda-tuned]`.

It needs PyTorch, for its profiler. A kernel of ours starts while the one before it still runs, so
each kernel is charged only the time from the end of the one before to its own end.
"""

import argparse
import collections
import fnmatch
import tempfile
from pathlib import Path

import numpy as np
import score
from torch.profiler import ProfilerActivity, profile
from workloads import WORKLOADS, Workload, model_path

RUNS = 20


def profile_row(runner: str, work: Workload, folder: Path, in_order: bool) -> None:
    provider = score.MLX if runner == "mlx" else score.CUDA
    _, model, options, config = score.set_up(runner, work)
    feeds = work.feeds(np.random.default_rng(0))
    session = score.open_session(model_path(model, folder, 0), provider, options, config)
    staged = "enable_cuda_graph" in options
    bound = staged or work.on_device
    caller = (
        score.Bound(session, work, feeds[0], score.DEVICES[provider], staged)
        if bound
        else score.Plain(session)
    )
    for _ in range(5):
        caller.run(feeds[0])
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(RUNS):
            caller.run(feeds[0])
    on_gpu = [event for event in recorded.events() if event.device_type.name == "CUDA"]
    on_gpu.sort(key=lambda event: event.time_range.end)
    times: dict[str, list[float]] = collections.defaultdict(list)
    previous_end = 0.0
    for place, event in enumerate(on_gpu):
        name = f"{place % (len(on_gpu) // RUNS)} {event.name}" if in_order else event.name
        times[name[:60]].append(event.time_range.end - max(event.time_range.start, previous_end))
        previous_end = event.time_range.end
    print(f"{work.name}, {runner}: {sum(map(sum, times.values())) / RUNS:.1f} us on the GPU")
    if in_order:
        print("  " + ", ".join(f"{name.split()[1]} {np.median(each):.1f}" for name, each in times.items()))
        return
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {sum(each) / RUNS:8.1f} us  {len(each) // RUNS:3} x {np.mean(each):6.1f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--runners", default="mlx")
    parser.add_argument("--in-order", action="store_true", help="list each launch of a run")
    options = parser.parse_args()
    folder = Path(tempfile.gettempdir(), "scoreboard-0")
    folder.mkdir(exist_ok=True)
    score.register()
    for work in WORKLOADS:
        if any(fnmatch.fnmatch(work.name, pattern) for pattern in options.patterns):
            for runner in options.runners.split(","):
                profile_row(runner, work, folder, options.in_order)


if __name__ == "__main__":
    main()
