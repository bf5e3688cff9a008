"""Flower's simulation engine, on a local Ray that contacts no other host or on a given cluster."""

import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from types import ModuleType

import psutil
import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from ..core.errors import InputError, RunError, import_extra
from ..core.plugins import load_files
from ..federation.calls import Exchange
from ..federation.client import Client
from ..federation.config import FederationConfig
from ..federation.federation import Federation
from .cohort import COHORTS, Cohort
from .grid import GridExchange, client_app

_clients: dict[str, Client] = {}
_HOME_VARIABLES = ("HOME", "USERPROFILE")  # Windows reads the second.


@COHORTS.register("ray")
class OnRay(Cohort):
    """As Flower nodes on its simulation engine, side by side.

    It needs the extra `ray`. Each client takes `threads` CPUs and, on the device "cuda", the GPU
    that Ray gives it. With equal `threads`, the weights equal those of `sequential`, bit for bit.

    With `ray_address` it joins that cluster and leaves it running. Each node then needs MetaMonkey,
    and the data and any model file at the same paths.

    Flower's telemetry and update check and Ray's usage statistics are switched off. A Ray that is
    started here stays on loopback, and gets a scratch `HOME` so that it does not probe cloud
    metadata addresses.

    It calls Flower's deprecated `run_simulation`, since Flower 1.42 has no other way to start a
    simulation from Python. The supported way is `flwr run .` in a checkout, with as many supernodes
    as the config has clients. Its run config takes the absolute paths `config` and `out`, and
    `resume=true` to continue a run. That command starts before MetaMonkey does, so you must set the
    switches yourself. It leaves Flower's SuperLink running, and exits with 0 even when the run
    failed. A finished run has a `model.safetensors`, and `metamonkey report` writes its page.
    """

    default_threads = 1

    def check(self, config: FederationConfig) -> None:
        import_ray(local=config.ray_address is None)

    def serve(self, federation: Federation, server: Callable[[Exchange], None]) -> None:
        config, app, stop = federation.config, ServerApp(), threading.Event()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            server(GridExchange(grid, config.clients, stop))

        nodes = client_app(RemoteClient(config, federation.data.digest()))
        try:
            with ray_session(config.ray_address) as ray:
                from flwr.simulation import run_simulation

                needs = resources_of(ray, config.threads, config.device, config.gpu_fraction)
                backend = {"client_resources": needs}
                run_simulation(app, nodes, config.clients, backend_config=backend)  # type: ignore[arg-type]
        finally:
            stop.set()


class RemoteClient:
    """Finds a worker process's `Client`. It travels with every message, so it holds no data."""

    def __init__(self, config: FederationConfig, digest: str | None, key: str = "") -> None:
        self._config = config
        self._digest = digest
        self._key = key or uuid.uuid4().hex

    def __call__(self, context: Context) -> Client:
        if self._key not in _clients:
            _clients.clear()
            load_files(self._config.plugins)
            torch.set_num_threads(self._config.threads or 1)
            device = worker_device(self._config.device)
            federation = Federation(self._config.model_copy(update={"device": device}))
            if self._digest not in (None, federation.data.digest()):
                raise InputError("This worker's copy of the dataset differs from the server's.")
            _clients[self._key] = Client(federation)
        return _clients[self._key]


def worker_device(device: str) -> str:
    """A Ray worker sees the GPU that it was given and no other, whatever that one's number is."""
    ray = sys.modules.get("ray")
    is_given_one = ray is not None and ray.is_initialized() and ray.get_gpu_ids()
    return "cuda" if is_given_one and _is_gpu(device) else device


def _is_gpu(device: str) -> bool:
    return device.lower().startswith("cuda")


def resources_of(
    ray: ModuleType, threads: int | None, device: str, gpu_fraction: float = 1
) -> dict[str, float]:
    """What one worker asks of Ray. If no node has that, Ray would wait for ever."""
    wanted = {"CPU": threads or 1, "GPU": gpu_fraction if _is_gpu(device) else 0}
    for resource, count in wanted.items():
        most = max(node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"])
        if most < count:
            raise InputError(
                f"A worker needs {count:g} {resource}s, and Ray's nodes have {most:g}."
            )
    return {"num_cpus": wanted["CPU"], "num_gpus": wanted["GPU"]}


def import_ray(local: bool) -> ModuleType:
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Or it prints a notice.
    if local:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps it on loopback, on Linux too.
    ray = import_extra("ray", "ray", "The Ray engine")
    if local:
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case it was imported earlier.
    return ray


@contextmanager
def ray_session(address: str | None) -> Iterator[ModuleType]:
    """Ray, connected to `address` or started here. A cluster that was joined is left running."""
    ray = import_ray(local=address is None)
    if ray.is_initialized():
        raise InputError("Ray is already connected in this process. Call ray.shutdown() first.")
    variables = {k: v for k, v in os.environ.items() if k.startswith("FLWR_")}
    if address is None:
        variables |= {"PYTHONPATH": _import_path()}
        variables |= {name: os.environ.get(name, str(Path.home())) for name in _HOME_VARIABLES}
    # Windows cannot remove a folder that a dying process still has open.
    with tempfile.TemporaryDirectory(
        prefix="metamonkey-ray-", ignore_cleanup_errors=True
    ) as scratch:
        try:
            with _scratch_home(Path(scratch)):
                ray.init(
                    address=address or "local",
                    include_dashboard=None if address else False,
                    logging_level="error",
                    runtime_env={"env_vars": variables},
                )
            yield ray
        except ConnectionError as error:
            raise RunError(f"Ray at {address} cannot be reached: {error}") from None
        finally:
            ray.shutdown()
            _end_processes_in(Path(scratch).resolve())


def _end_processes_in(folder: Path) -> None:
    """Ray's workers outlive its shutdown for a while, orphaned. Their working folder tells them."""
    found = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    for process in found:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(found, timeout=5)


def _import_path() -> str:
    """This process's, led by the folder of these packages if an editable install hides that."""
    paths = [str(Path(path).resolve()) for path in sys.path]
    packages = str(Path(__file__).resolve().parents[2])
    return os.pathsep.join(paths if packages in paths else [packages, *paths])


@contextmanager
def _scratch_home(folder: Path) -> Iterator[None]:
    """Start Ray's processes in a folder of their own, which is their home too.

    A Ray head probes cloud metadata addresses unless it finds this file at home. And workers import
    from the folder that Ray started in, where a user's own meta.py would shadow the package.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    homes = {name: os.environ[name] for name in _HOME_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_HOME_VARIABLES, str(folder)))
    try:
        with chdir(folder):
            yield
    finally:
        for name in _HOME_VARIABLES:
            del os.environ[name]
        os.environ.update(homes)
