"""vLLM calls Baton: `vllm serve MODEL --scheduler-cls baton.vllm.BatonScheduler`."""


def __getattr__(name: str) -> type:
    # Only `scheduler` imports vLLM, so the other modules work without it.
    if name != "BatonScheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from baton.vllm.scheduler import BatonScheduler

    return BatonScheduler
