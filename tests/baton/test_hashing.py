from array import array

from baton.hashing import BlockHasher, block_hashes


def hashes(tokens, salt="", spans=()):
    return list(block_hashes(array("i", tokens), 4, salt, spans))


def test_each_full_block_before_the_last_token_has_a_hash():
    assert [len(hashes(range(n))) for n in (1, 4, 5, 8, 9)] == [0, 0, 1, 1, 2]


def test_a_hash_covers_its_prefix_its_salt_and_the_spans_that_begin_by_then():
    def shared(other):
        return [mine == theirs for mine, theirs in zip(hashes([0] * 13), other, strict=True)]

    assert shared(hashes([0] * 12 + [9])) == [True, True, True]
    assert shared(hashes([0] * 7 + [9] + [0] * 5)) == [True, False, False]
    assert shared(hashes([0] * 13, salt="other")) == [False, False, False]
    assert shared(hashes([0] * 13, spans=[(5, 2, b"cat"), (12, 1, b"dog")])) == [True, False, False]


def test_remembered_runs_change_no_hash():
    remembering, tokens = BlockHasher(most_runs=4), array("i", range(3000))
    edited = tokens[:700] + array("i", [7]) + tokens[701:]
    for prompt in (tokens[:1500], tokens, edited, tokens):
        for salt, spans in (("a", ()), ("b", ()), ("a", [(600, 5, b"image")])):
            assert remembering(prompt, 4, salt, spans) == BlockHasher(0)(prompt, 4, salt, spans)
    assert remembering(tokens, 4, "a")[:100] == remembering(tokens[:401], 4, "a")
