"""All that meets Flower: its strategies, and the channel's two ends for a user's own app."""

import os

# Flower and Ray read these as they are imported, and contact other hosts without them.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
)
