"""Runs work with nothing else under way, and after an error finds the sequence at fault."""

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Output, SequenceError, Work
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.errors import Failure, require_device


def checked(result: list[int] | Output, owed_tokens: int) -> Output:
    output = result if isinstance(result, Output) else Output(result)
    if len(output.token_ids) != owed_tokens:
        raise SequenceError(
            f"the engine returned {len(output.token_ids)} tokens, not {owed_tokens}"
        )
    return output


def run_bisecting(epoch: Epoch, work: list[Work]) -> tuple[list[Work], Output, bool]:
    """The work that got done, what it gave, and whether that took only one try."""
    if not work:
        return [], Output([]), True
    try:
        output = checked(epoch.engine.step(work), sum([item.samples for item in work]))
    except Exception as error:
        failure = Failure.of(error) if len(work) == 1 else None
    else:
        return work, output, True
    # Out here the traceback is gone, and with it the device memory that the failed step held.
    require_device(epoch.engine)
    if failure is not None:
        epoch.end(work[0].sequence, pb.UPDATE_KIND_FAILED, *failure)
        return [], Output([]), False
    head, first, _ = run_bisecting(epoch, work[: len(work) // 2])
    tail, second, _ = run_bisecting(epoch, work[len(work) // 2 :])
    output = Output(
        first.token_ids + second.token_ids,
        first.logprobs + second.logprobs,
        first.late + second.late,
    )
    return head + tail, output, False
