import pytest

from baton.gateway import catalog
from baton.gateway.cells import failover, pool, reloading
from baton.gateway.cells.route import RoutedStream


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    """Checks come often, and on a loaded machine no cell is passed over for being slow."""
    monkeypatch.setattr(failover, "CHECK_S", 0.01)
    monkeypatch.setattr(failover, "_WATCH_S", 0.01)
    monkeypatch.setattr(catalog, "FRESH_S", 0.05)
    monkeypatch.setattr(reloading, "POLL_S", 0.01)
    monkeypatch.setattr(pool, "QUICK_S", 1.0)


@pytest.fixture
def verdicts(monkeypatch):
    """Whether a cell fitted, each time that the gateway thought of moving an answer there."""
    found, fits = [], RoutedStream.fits

    def noted(self, cell):
        found.append(fits(self, cell))
        return found[-1]

    monkeypatch.setattr(RoutedStream, "fits", noted)
    return found
