"""Times `true` through the server against docker-py's `exec_run`, in the same container.

sandboxctl testbed --backend docker -- scripts/with-server \\
    target/python/bin/python clients/python/bench.py
"""

from __future__ import annotations

import argparse
import asyncio
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing

import docker

from sandbox_driver import AsyncClient, Client

ROUNDS = 10
WARM_UP = 3
TARGET = 10


def timed(run: Callable[[], int | None], count: int) -> list[float]:
    """The milliseconds that each of `count` runs takes, after some that are not counted."""
    times = []
    for _ in range(WARM_UP + count):
        began = time.perf_counter()
        code = run()
        times.append((time.perf_counter() - began) * 1000)
        if code != 0:
            sys.exit(f"`true` has given {code}")
    return times[WARM_UP:]


async def timed_async(name: str, count: int) -> list[float]:
    async with AsyncClient() as client:
        box, times = await client.get(name), []
        for _ in range(WARM_UP + count):
            began = time.perf_counter()
            ran = await box.exec(["true"])
            times.append((time.perf_counter() - began) * 1000)
            if not ran.ok:
                sys.exit(f"`true` has given {ran.code}")
    return times[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a command against docker-py's exec_run.")
    parser.add_argument("--count", type=int, default=300, help="commands for each client")
    each = max(1, parser.parse_args().count // ROUNDS)
    runtime = os.environ.get("TESTBED_RUNTIME", "")
    if not runtime.startswith("docker:///"):
        sys.exit("Run this under `sandboxctl testbed --backend docker -- scripts/with-server`.")
    socket = "unix://" + runtime.removeprefix("docker://").partition("?")[0]

    times: dict[str, list[float]] = {"Client": [], "AsyncClient": [], "docker-py": []}
    with (
        closing(docker.DockerClient(base_url=socket, version="auto")) as daemon,
        Client() as client,
        client.run(os.environ["SANDBOX_TEST_IMAGE"]) as box,
    ):
        container = daemon.containers.get(str(box.status().containers[0].id))
        # In turns, so that a change in the machine's load meets all three.
        for _ in range(ROUNDS):
            times["Client"] += timed(lambda: box.exec(["true"]).code, each)
            times["AsyncClient"] += asyncio.run(timed_async(box.name, each))
            times["docker-py"] += timed(lambda: container.exec_run(["true"]).exit_code, each)

    baseline = statistics.median(times["docker-py"])
    print(f"| `true`, {each * ROUNDS} times | Median | p99 | Times faster |\n|---|---|---|---|")
    for name, own in times.items():
        median, p99 = statistics.median(own), sorted(own)[math.ceil(len(own) * 0.99) - 1]
        print(f"| {name} | {median:.2f} ms | {p99:.2f} ms | {baseline / median:.1f} |")
    is_met = baseline / statistics.median(times["Client"]) >= TARGET
    print(f"\nThe target of {TARGET} times is {'met' if is_met else 'missed'}.")


if __name__ == "__main__":
    main()
