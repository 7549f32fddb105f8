import dataclasses
import json
import sys
from dataclasses import dataclass
from typing import Annotated, cast

import typer

from baton.cli.terminal import printable
from baton.client import Answer, RequestOptions, Stream
from baton.config.settings import SettingError, Settings, option
from baton.encoding import decode
from baton_cli.connection import ConnectionSettings, connect


@dataclass(frozen=True, kw_only=True)
class RequestSettings(Settings):
    """The request that `generate` sends."""

    model: str | None = option(None, "The model's name. Not needed when there is only one.")
    priority: int | None = option(None, "Lower is more urgent. By default, 0.")
    tenant: str | None = option(None, "Whose share and prefix cache the request uses.")
    ttft_slo_ms: float | None = option(None, "Target for the time to the first token.")
    tpot_slo_ms: float | None = option(None, "Target for the mean time of each later token.")
    max_tokens: int = option(256, "The most tokens the answer may have.", minimum=1)
    temperature: float = option(0.0, "0 always picks the likeliest token.")
    top_k: int | None = option(None, "Keep only this many of the likeliest tokens.")
    top_p: float | None = option(None, "Keep the likeliest tokens up to this total probability.")
    presence_penalty: float | None = option(None, "Taken from the logit of a token already used.")
    frequency_penalty: float | None = option(None, "The same, for each time that it was used.")
    repetition_penalty: float | None = option(
        None, "Above 1, makes the tokens of the prompt and the answer less likely."
    )
    seed: int | None = option(None, "The same seed gives the same answer. By default, random.")
    ignore_eos: bool = option(False, "Go on past the model's end-of-sequence tokens.")
    stop: tuple[str, ...] = option((), "A string that ends the answer. May be repeated.")
    stop_token_ids: tuple[int, ...] = option((), "A token that ends the answer. May be repeated.")
    session_id: str | None = option(None, "Names the conversation that this is a turn of.")
    ends_session: bool = option(False, "This is the conversation's last turn.")
    request_id: str | None = option(None, "Names the request. By default, random.")
    timeout_s: float | None = option(None, "Give up after this long.")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Settings):
    """How `generate` reads its prompt and prints the answer."""

    chat: bool = option(False, "Send the prompt as a user's message, through the chat template.")
    system: str | None = option(None, "A system message to put before it. Implies --chat.")
    json: bool = option(False, "Print JSON.")


def run(
    connection: ConnectionSettings,
    request: RequestSettings,
    settings: GenerateSettings,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="The text, or its words. By default, standard input.")
    ] = None,
) -> None:
    text = " ".join(prompt) if prompt and prompt != ["-"] else _read_stdin()
    if not text:
        raise SettingError("the prompt is empty; give one as an argument, or on standard input")
    options = cast(RequestOptions, dataclasses.asdict(request))
    if settings.chat or settings.system:
        system = [{"role": "system", "content": settings.system}] if settings.system else []
        options["messages"] = [*system, {"role": "user", "content": text}]
    with connect(connection) as client:
        stream = client.generate(None if "messages" in options else text, **options)
        if settings.json:
            answer = dataclasses.asdict(stream.result())
            del answer["logprobs"], answer["reply"]  # this command asks for neither
            print(json.dumps(answer))
        elif _print_pieces(stream).finish_reason == "length" and sys.stderr.isatty():
            print(f"(cut off at --max-tokens {request.max_tokens})", file=sys.stderr)


def _read_stdin() -> str:
    if sys.stdin.isatty():
        raise SettingError("give a prompt as an argument, or on standard input")
    try:
        return decode(sys.stdin.buffer.read(), windows=False).replace("\r\n", "\n")
    except UnicodeError as error:
        raise SettingError(f"standard input: {error}") from None


def _print_pieces(stream: Stream) -> Answer:
    """A pipe gets the text exactly. A terminal gets it without control characters."""
    on_terminal, started = sys.stdout.isatty(), False
    try:
        for piece in stream:
            print(printable(piece.text) if on_terminal else piece.text, end="", flush=True)
            started = True
    finally:
        if started:
            print(flush=True)  # also before an error, so that it starts a line
    return stream.result()
