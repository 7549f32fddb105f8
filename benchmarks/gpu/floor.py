"""The steps that are timed, and the least time that the hardware could take for each."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Step(NamedTuple):
    sequences: int
    new: int  # tokens of each
    length: int  # with the new tokens

    def __str__(self) -> str:
        if self.new == 1:
            return f"decode, {self.sequences} of {self.length:,}"
        context = self.length - self.new
        return f"prefill, {self.new:,}" + (f" after {context:,}" if context else "")

    def shrunk(self, factor: int) -> "Step":
        return Step(*(-(-size // factor) for size in self))


class Expected(NamedTuple):
    """In times the floor."""

    baton: float  # the target
    plain: float  # what plain torch, Triton and graphs are known to reach on an H100


STEPS = {
    Step(1, 1, 1024): Expected(1.2, 6.6 / 5.0),
    Step(64, 1, 1024): Expected(1.2, 10.2 / 7.9),
    Step(256, 1, 1024): Expected(1.2, 21.7 / 16.5),
    Step(1, 2048, 2048): Expected(1.2, 48.6 / 37.3),
    Step(1, 2048, 16384 + 2048): Expected(1.35, 103 / 59.5),
}


class Shape(NamedTuple):
    """Of a Llama."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        return cls(
            config["num_hidden_layers"],
            hidden,
            heads,
            config.get("num_key_value_heads") or heads,
            config.get("head_dim") or hidden // heads,
            config["intermediate_size"],
            config["vocab_size"],
        )

    def layer_weights(self) -> list[tuple[int, int]]:
        """Of the queries with keys and values, attention's output, gate with up, and down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            (self.hidden, self.heads * self.head_dim),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]


def floor_ms(shape: Shape, step: Step, elements_per_ms: float, flops_per_ms: float) -> float:
    """The time to read what the step must read, or to do its arithmetic, whichever is longer."""
    sequences, new, length = step
    body = shape.layers * sum(rows * columns for rows, columns in shape.layer_weights())
    head = shape.vocab * shape.hidden
    kv = sequences * length * shape.layers * 2 * shape.kv_heads * shape.head_dim
    pairs = new * (length - new / 2) * shape.layers * shape.heads
    flops = sequences * (2 * body * new + 2 * head + 4 * pairs * shape.head_dim)
    return max((body + head + kv) / elements_per_ms, flops / flops_per_ms)
