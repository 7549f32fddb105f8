from array import array

from baton.decode_runs import ReportBatcher, split


def test_steps_of_the_same_sequences_are_one_run_listed_by_sequence():
    batcher = ReportBatcher(interval_s=1, most_steps=8)
    for attempts, token_ids in ([[1, 2], [10, 20]], [[1, 2], [11, 21]], [[2], [22]]):
        batcher.add(attempts, token_ids)
    runs = [(list(run.attempts), run.steps, list(run.token_ids)) for run in batcher.take(0)]
    assert runs == [([1, 2], 2, [10, 11, 20, 21]), ([2], 1, [22])]
    assert (batcher.steps, batcher.take(0)) == (0, [])


def test_tokens_are_due_an_interval_after_the_last_were_taken_or_at_the_most_steps():
    batcher = ReportBatcher(interval_s=1, most_steps=2)
    batcher.add([1], [10])
    assert batcher.is_due(5)
    batcher.take(5)
    batcher.take(5.5)  # which has no tokens, and so must not put off the next
    batcher.add([1], [11])
    assert (batcher.is_due(5.9), batcher.is_due(6)) == (False, True)
    batcher.add([1], [12])
    assert batcher.is_due(5)


def test_a_split_keeps_tokens_that_are_zero():
    pieces = split(array("i", [7, 0, 0, 0]), 2)
    assert [list(array("i", piece)) for piece in pieces] == [[7, 0], [0, 0]]
    assert split(array("i"), 1) == []
