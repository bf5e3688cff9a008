"""The same two apps for `flwr run .`, configured by `[tool.flwr.app.config]` in pyproject.toml.

Flower finds them by reading this file, so `server` and `client` must be plain assignments.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from harness.core.devices import torch_threads
from harness.core.errors import InputError
from harness.engines.grid import GridExchange, client_app
from harness.engines.ray import RemoteClient
from harness.federation.client import Client
from harness.federation.config import FederationConfig

from .runs.federate import serving
from .runs.toml import read_config


def _absolute(context: Context, key: str) -> Path:
    path = Path(str(context.run_config[key]))
    if not path.is_absolute():
        raise InputError(f"{key}: give an absolute path, since Flower runs the app elsewhere.")
    return path


def _config(context: Context) -> FederationConfig:
    given = read_config(_absolute(context, "config")) if context.run_config["config"] else {}
    for key in given.keys() & {"engine", "ray_address", "gpu_fraction"}:
        raise InputError(f"{key}: under `flwr run`, Flower's own settings choose this.")
    return FederationConfig(**{"threads": 1, **given, "engine": "ray"})


def _find_client(context: Context) -> Client:
    return RemoteClient(_config(context), None, key=str(context.run_id))(context)


server = ServerApp()
client = client_app(_find_client)


@server.main()
def _serve(grid: Grid, context: Context) -> None:
    config, out = _config(context), _absolute(context, "out")
    resume = bool(context.run_config["resume"])
    with serving(config, out, resume=resume, overwrite=False) as run, torch_threads(config.threads):
        run.run(GridExchange(grid, run.federation.config.clients))
