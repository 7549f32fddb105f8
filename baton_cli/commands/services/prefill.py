from prefill_worker.service import run

__all__ = ["run"]
