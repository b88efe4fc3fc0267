import argparse
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import (
    browser,
    bursts,
    command_start,
    crowds,
    dashboard,
    fan_out,
    large_memory,
    lineage_queries,
    load,
    long_lineage,
    many_files,
    microvm,
    network,
    open_database,
    ordinary_work,
    pause,
    peers,
    processor_time,
    restart,
    search,
    small_changes,
    streamed_children,
    streaming,
    transfers,
)
from bench.measure import SETTINGS, BenchError, Row
from bench.report import format_table, write_chart, write_samples
from harness import BINARY, BROWSER_PACKAGES, TOOL_PACKAGES, Server, ServerError, scratch_folder

BENCHMARKS: dict[str, Callable[[Server, int], list[Row]]] = {
    "fan-out": fan_out.run,
    "fan-out-released": fan_out.run_against_released,
    "streamed": streamed_children.run,
    "workspace": fan_out.run_workspace,
    "processor-time": processor_time.run,
    "rollback": search.run_rollback,
    "search": search.run,
    "pool": bursts.run_pool,
    "bursts": bursts.run,
    "peers": peers.run,
    "pause": pause.run,
    "large-memory": large_memory.run_first_branch,
    "large-rebranch": large_memory.run_later_branches,
    "large-snapshot": large_memory.run_snapshot,
    "crowds": crowds.run,
    "browser": browser.run,
    "database": open_database.run,
    "many-files": many_files.run,
    "more-files": many_files.run_ten_times,
    "small-changes": small_changes.run,
    "ordinary-work": ordinary_work.run,
    "repeated": long_lineage.run_repeated,
    "network": network.run,
    "deep": long_lineage.run_deep,
    "command": command_start.run,
    "transfers": transfers.run,
    "sql": lineage_queries.run,
    "streaming": streaming.run,
    "dashboard": dashboard.run,
    "load": load.run,
    "cycles": load.run_cycles,
    "restart": restart.run,
}
# Under emulation these take many minutes.
ON_REQUEST: dict[str, Callable[[Server, int], list[Row]]] = {
    "microvm": partial(microvm.run_fan_out, [1, 10]),
    "microvm-100": partial(microvm.run_fan_out, [100]),
    "microvm-pause": microvm.run_pause,
}
USUAL_RUNS = 5
RUNS = dict.fromkeys(["fan-out", "fan-out-released", "streamed", "rollback", "pool", "bursts"], 10) | {
    "more-files": 3,
    "search": 3,
}
EXTRA_SETTINGS = {
    "ordinary-work": {"COPPICE_PACKAGES": TOOL_PACKAGES},
    "browser": {"COPPICE_PACKAGES": BROWSER_PACKAGES},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench", description="Exits with 1 if a target is missed, and 2 if a benchmark fails."
    )
    parser.add_argument("--runs", type=int, help="runs behind each median (default: 3 to 10)")
    parser.add_argument(
        "--out", type=Path, default=BINARY.parent / "bench", help="for the samples and the chart"
    )
    parser.add_argument(
        "--only", choices=BENCHMARKS | ON_REQUEST, action="append", help="run just this benchmark"
    )
    options = parser.parse_args()
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")

    results: dict[str, list[Row]] = {}
    failed = False
    for name in options.only or BENCHMARKS:
        print(f"{name}: starting a server", file=sys.stderr)
        settings = SETTINGS | EXTRA_SETTINGS.get(name, {})
        try:
            with scratch_folder() as folder, Server(folder / "data", env=settings) as server:
                os.environ.update(server.e2b_env)
                runs = options.runs or RUNS.get(name, USUAL_RUNS)
                results[name] = (BENCHMARKS | ON_REQUEST)[name](server, runs)
        except (BenchError, ServerError) as error:
            print(f"bench: {name}: {error}", file=sys.stderr)
            failed = True

    machine = f"{len(os.sched_getaffinity(0))} cores, Linux {platform.release()}"
    print(f"\nMedians of interleaved runs; {machine}\n\n{format_table(results)}")
    if any(results.values()):
        options.out.mkdir(parents=True, exist_ok=True)
        write_samples(results, machine, options.out / "samples.json")
        write_chart(results, machine, options.out / "chart.svg")
        print(f"\nThe samples and their chart are in {options.out}")
    targets = [target for rows in results.values() for row in rows for target in row.targets]
    sys.exit(2 if failed else 0 if all(target.met for target in targets) else 1)


if __name__ == "__main__":
    main()
