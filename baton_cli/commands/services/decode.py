from decode_worker.service import run

__all__ = ["run"]
