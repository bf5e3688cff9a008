"""Run jobs here, in processes side by side, or on a Ray cluster. A crash fails one job alone."""

import os
import tempfile
import threading
import time
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from joblib.externals import loky

from harness.core.storage import write_files
from harness.engines.ray import ray_session, resources_of, worker_device

from .jobs import Job, Outcome

Finished = Generator[tuple[Job, dict[str, Outcome]], None, None]
Files = dict[str, bytes]

# Each of these vouches for files that must be there before it.
_WRITE_ORDER = {
    "config.json": -1,
    "server.safetensors": 1,
    "model.safetensors": 2,
    "result.json": 3,
}


def run_here(jobs: list[Job], runs: Path) -> Finished:
    return ((job, job.run(runs / job.key)) for job in jobs)


def run_in_processes(jobs: list[Job], runs: Path, count: int) -> Finished:
    # A pool for each worker, since one dead worker breaks its whole pool. loky's, unlike the
    # standard library's, does not run the caller's script again.
    pools = [_new_pool() for _ in range(min(count, len(jobs)))]
    idle, waiting = list(range(len(pools))), jobs[::-1]
    running: dict[Future[dict[str, Outcome]], tuple[Job, int]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job, slot = waiting.pop(), idle.pop()
                running[pools[slot].submit(job.run, runs / job.key)] = job, slot
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, slot = running.pop(future)
                idle.append(slot)
                try:
                    outcome = future.result()
                except Exception as error:
                    pools[slot].shutdown(kill_workers=True)
                    pools[slot] = _new_pool()
                    outcome = job.failed(error)
                yield job, outcome
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _new_pool() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),))


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers, which would hold their runs' locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # On Windows a launcher may stand between the two.
        threading.Thread(target=watch, daemon=True).start()


def run_on_ray(jobs: list[Job], runs: Path, address: str, most: int | None) -> Finished:
    """A run's folder travels to its worker and back, so the nodes need no shared disk."""
    with ray_session(address) as ray:
        task = ray.remote(max_retries=0)(_run_away_from_home)
        most = most or max(1, int(ray.cluster_resources().get("CPU", 1)))
        waiting = jobs[::-1]
        running: dict[Any, Job] = {}
        while waiting or running:
            while waiting and len(running) < most:
                job = waiting.pop()
                needs = resources_of(
                    ray, job.settings["threads"], job.settings.get("device", "cpu")
                )
                running[task.options(**needs).remote(job, _read_files(runs / job.key))] = job
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                outcome, files = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome, files = job.failed(error), {}
            _write_files(runs / job.key, files)
            yield job, outcome


def _run_away_from_home(job: Job, files: Files) -> tuple[dict[str, Outcome], Files]:
    if device := job.settings.get("device"):
        job = replace(job, settings=job.settings | {"device": worker_device(device)})
    with tempfile.TemporaryDirectory(prefix="metamonkey-") as scratch:
        _write_files(Path(scratch), files)
        outcome = job.run(Path(scratch))
        written = _read_files(Path(scratch))
    return outcome, {name: data for name, data in written.items() if files.get(name) != data}


def _read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write_files(folder: Path, files: Files) -> None:
    names = sorted(files, key=lambda name: _WRITE_ORDER.get(Path(name).name, 0))
    write_files({folder / name: files[name] for name in names})
