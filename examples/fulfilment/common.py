"""What the three services agree on."""

import os
from dataclasses import dataclass

BROKER = os.environ.get("BROKER") or None


@dataclass
class Purchase:
    id: str
    customer: str
    sku: str
    quantity: int
    cents: int


def database_of(service: str) -> str:
    """With nothing set, the services share one SQLite file, which is then their broker too."""
    return os.environ.get(f"{service.upper()}_DATABASE", "sqlite:///fulfilment.db")
