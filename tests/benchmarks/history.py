"""Times `ccxray usage` against ccusage, the status line, and the dashboard's queries on a large history."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from big_history import LONG_LAUNCH, LONG_SESSION, fill_history
from ccxray_core import History
from corpus import write_corpus

CCXRAY = [str(Path(sys.executable).with_name("ccxray"))]
SUMMARY = (
    "import sys, ccxray_core; h = ccxray_core.History.open(); h.summary(h.session_of_launch(sys.argv[1]))"
)
STATUS = json.dumps({"rate_limits": {"five_hour": {"used_percentage": 12, "resets_at": 2**32}}}).encode()


def read_tree_rss_mb(pid):
    """Return the resident memory of a process and its children, on Linux."""
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        process_mb = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        return process_mb + sum(map(read_tree_rss_mb, children))
    return 0


def time_command(command, environment, stdin_bytes=b""):
    """Return the output of `command`, and its wall ms, CPU ms and peak MB, including its children."""
    peak, has_exited = 0, threading.Event()

    def sample_memory():
        nonlocal peak
        while not has_exited.wait(0.02):
            peak = max(peak, read_tree_rss_mb(process.pid))

    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=output)
        threading.Thread(target=sample_memory).start()
        with process.stdin:
            process.stdin.write(stdin_bytes)
        _, status, resource_usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - start, status
        has_exited.set()
        assert status == 0, command
        output.seek(0)
        return output.read(), (wall * 1e3, (resource_usage.ru_utime + resource_usage.ru_stime) * 1e3, peak)


def print_medians(results):
    for name, runs in results.items():
        wall, cpu, megabytes = map(median, zip(*runs, strict=True))
        print(
            f"{name:44}{wall:9,.0f} ms{cpu:9,.0f} ms CPU" + f"{megabytes:7,.0f} MB" * (wall > 200), flush=True
        )


def measure_import(directory, options):
    home, history_directory = directory / f"home-{options.megabytes}", directory / "state"
    if not (totals_path := home / "totals.json").exists():
        totals_path.write_text(json.dumps(write_corpus(home, options.megabytes)))
    expected, results = json.loads(totals_path.read_text()), {}
    environment = {"HOME": str(home), "CCXRAY_HOME": str(history_directory), "TZ": "UTC"}
    print(f"{options.megabytes:,} MB of transcripts, {expected['turns']:,} turns")
    for _ in range(options.rounds):
        if options.ccusage:
            output, measurements = time_command(
                [options.ccusage, "daily", "--json", "--offline"], environment
            )
            assert json.loads(output)["totals"]["outputTokens"] == expected["output_tokens"]
            results.setdefault("ccusage daily", []).append(measurements)
        shutil.rmtree(history_directory, ignore_errors=True)
        for name in ("first", "repeated"):
            output, measurements = time_command([*CCXRAY, "usage", "--json"], environment)
            assert expected.items() <= json.loads(output)["totals"].items()
            results.setdefault(f"ccxray usage, {name}", []).append(measurements)
    if options.index:
        for name in ("first", "repeated"):
            results[f"ccxray search, {name}"] = [
                time_command([*CCXRAY, "search", "event", "loop"], environment)[1]
            ]
    print_medians(results)


def measure_queries(directory, options):
    history_directory = directory / f"history-{options.turns}"
    if not history_directory.exists():
        fill_history(history_directory, options.turns)
    print(f"A history of {options.turns:,} turns")
    environment = {"HOME": str(directory), "CCXRAY_HOME": str(history_directory)}
    commands = {
        "python -c pass": ["-c", "pass"],
        "One summary, as a whole process": ["-c", SUMMARY, LONG_LAUNCH],
        "Status line, as a whole process": [
            "-m",
            "ccxray_core.statusline",
            str(history_directory),
            "default",
        ],
    }
    print_medians(
        {
            name: [time_command([sys.executable, *arguments], environment, STATUS)[1] for _ in range(15)]
            for name, arguments in commands.items()
        }
    )
    history = History.open(history_directory)
    last = history.briefs(LONG_SESSION).items[-1].id
    queries = {
        "live(), over a day": lambda: history.live(86_400),
        "projects()": history.projects,
        "summaries()": history.summaries,
        "summaries() of a model": lambda: history.summaries(model="gpt-5.5"),
        "series() by model, 30 days": lambda: history.series("model", since="30d"),
        "series() by project, all time": lambda: history.series("project"),
        "briefs() of 2,000 turns": lambda: history.briefs(LONG_SESSION),
        "lanes() of 2,000 turns": lambda: history.lanes(LONG_SESSION),
        "makeup() of 2,000 turns": lambda: history.makeup(LONG_SESSION),
        "turn()": lambda: history.turn(last),
        "search(), a common word": lambda: history.search("the"),
        "search(), words seldom together": lambda: history.search("input gauss signature"),
        "search(), the start of a word": lambda: history.search("inp"),
        "search(), in a large project": lambda: history.search("input", cwd="/code/project-1"),
        "search(), in a small project": lambda: history.search("input", cwd="/code/project-55"),
    }
    print_medians(
        {name: [time_call(function) for _ in range(options.rounds)] for name, function in queries.items()}
    )


def time_call(function):
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return (time.perf_counter() - wall) * 1e3, (time.process_time() - cpu) * 1e3, 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ccusage", help="its native binary; without it only ours is timed")
    parser.add_argument("--megabytes", type=int, default=1_000, help="of transcripts; 0 leaves them out")
    parser.add_argument(
        "--turns", type=int, default=200_000, help="in the history; try 1000000, or 0 for none"
    )
    parser.add_argument(
        "--index", action="store_true", help="also time the first search, which indexes the text"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a directory that keeps the generated data between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.megabytes:
            measure_import(options.keep or Path(scratch), options)
        if options.turns:
            measure_queries(options.keep or Path(scratch), options)


if __name__ == "__main__":
    main()
