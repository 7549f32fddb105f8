"""An urgent question among background work. Start `baton up --max-sequences 2 --no-lending`.

Usage: cut_in.py [HOST:PORT]
"""

import sys

from baton.client import Client

with Client(*sys.argv[1:]) as client:
    client.wait_ready()
    background = [
        client.generate(f"A long story about {topic}:", priority=10, max_tokens=96, ignore_eos=True)
        for topic in ("a lighthouse", "a bicycle")
    ]
    for stream in background:
        stream.read()  # it has begun

    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in client.generate(messages=question, priority=0, max_tokens=24):
        print(piece.text, end="", flush=True)
    print()

    for stream in background:
        usage = stream.result().usage
        print(f"background: {usage.output_tokens} tokens, preempted {usage.preemptions} times")
