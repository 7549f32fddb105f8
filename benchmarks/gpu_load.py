"""What the parts of gpu.py agree on: their flags, the requests, and where figures go."""

import argparse
import json
import random
import sys
import traceback
from pathlib import Path
from typing import NoReturn


def exit_after(error: Exception) -> NoReturn:
    """A failed load's one line says too little about a kernel that broke, so its cause is shown."""
    if error.__cause__:
        traceback.print_exception(error.__cause__)
    sys.exit(str(error))


class Load(argparse.Namespace):
    figures: Path
    model: str
    device: str
    shrink: int

    @classmethod
    def parse(cls, description: str | None, *layouts: str) -> "Load":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("figures", type=Path, help="gets a line of JSON for each result")
        if layouts:
            parser.add_argument("layout", choices=layouts)
        parser.add_argument("--model", default="llama3-8b")
        parser.add_argument("--device", default="cuda")
        parser.add_argument("--shrink", type=int, default=1, help="divides batches and lengths")
        return parser.parse_args(namespace=cls())

    def size(self, full: int) -> int:
        return -(-full // self.shrink)

    @property
    def output_tokens(self) -> int:
        return self.size(128)

    def prompts(self, vocab_size: int, count: int = 64, tokens: int = 1024) -> list[list[int]]:
        """New ones each time, so that a prefix cache gains nothing."""
        length = self.size(tokens)
        return [random.choices(range(vocab_size), k=length) for _ in range(self.size(count))]

    def record(self, **figures: float | str) -> None:
        with self.figures.open("a") as file:
            print(json.dumps(figures), file=file)
