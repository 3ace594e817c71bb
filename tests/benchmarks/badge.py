"""How long a badge refresh takes as a whole process, run as Herdr runs it, in a small and a large history."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from big_history import LONG_LAUNCH, fill_history
from ccxray_core import History
from fake_herdr import FakeHerdr

LAUNCHER = f"""
from ccxray_core.history import get_default_history_directory
from ccxray_core.launch_registry import register_launch
with register_launch(get_default_history_directory(), {LONG_LAUNCH!r}, agent="claude"):
    input("up")
"""


def format_timings(run, runs):
    wall, cpu_times = [], []
    for _ in range(runs):
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        run()
        wall.append(time.perf_counter() - started)
        cpu_times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
    median, fastest, cpu_ms = (
        1000 * s for s in (statistics.median(wall), min(wall), statistics.median(cpu_times))
    )
    return f"median {median:5.1f} ms, fastest {fastest:5.1f}, median CPU {cpu_ms:5.1f}"


def measure_refresh(scratch, home, runs):
    with History.open(home) as history:
        turns, session_ids = history.totals().turns, [item.id for item in history.summaries(limit=8).items]
    command_directory = Path(sys.executable).parent
    environment = {"HOME": str(scratch), "CCXRAY_HOME": str(home), "PATH": "/usr/bin:/bin"}
    with FakeHerdr(environment) as herdr:
        subprocess.run(
            [command_directory / "ccxray", "herdr", "install"],
            env=herdr.environment,
            check=True,
            capture_output=True,
        )
        pane = herdr.add_pane(command=[sys.executable, "-c", LAUNCHER], agent="claude", status="working")
        pane.wait_for("up")
        for count in (1, 8):
            while len(herdr.panes) < count:
                herdr.add_pane(agent="claude", session=session_ids[len(herdr.panes) % len(session_ids)])
            herdr.invoke("refresh-badges")
            time.sleep(1)
            timings = format_timings(lambda: herdr.invoke("refresh-badges"), runs)
            assert all("%" in herdr.get_badge(item)["context"][0] for item in herdr.panes)
            print(f"{turns:>9,} turns, refresh of {count} pane(s):   {timings}")
        timings = format_timings(lambda: herdr.change(pane, "working"), runs)
        print(f"{turns:>9,} turns, event in 1 of {count} panes: {timings}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--turns", type=int, default=50_000, help="of the large history; a million take minutes"
    )
    parser.add_argument(
        "--history", type=Path, help="a directory that big_history.py has filled, to use instead"
    )
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    os.environ.pop("TEST_HERDR_SCHEMA", None)
    print(
        f"{'Python doing nothing':>37}:",
        format_timings(lambda: subprocess.run([sys.executable, "-c", ""]), options.runs),
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        measure_refresh(directory, fill_history(directory / "small", 100), options.runs)
        if options.history:
            (directory / "large").mkdir()
            (directory / "large/history.sqlite3").symlink_to(options.history.resolve() / "history.sqlite3")
        measure_refresh(
            directory,
            directory / "large" if options.history else fill_history(directory / "large", options.turns),
            options.runs,
        )
