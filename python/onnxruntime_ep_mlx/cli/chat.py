"""`ort-mlx chat`: streams text from an onnxruntime-genai model."""

import argparse
import json
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any

from .._genai import find_folder, genai, genai_model, paging
from . import common


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1")
    return int(text)


def add_command(commands: Any) -> None:
    parser = common.add_parser(commands, "chat", "stream text from an onnxruntime-genai model")
    parser.add_argument("folder", metavar="FOLDER", help="the folder with genai_config.json")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="answer this and end; without it, each line of input is a turn"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", metavar="N", type=_count, default=512, help="of one answer (512)")
    parser.add_argument(
        "-o",
        "--option",
        metavar="NAME=VALUE",
        type=common._pair,
        action="append",
        default=[],
        help="a provider option",
    )
    parser.set_defaults(run=run)


class Dense:
    """Generates with one cache, of which each turn keeps what its prompt still begins with."""

    def __init__(self, model: Any) -> None:
        self.model, self.generator = model, None
        self.settings = genai().GeneratorParams(model)
        self.room = int(self.settings.get_search_options()["max_length"])

    def answer(self, prompt: list[int], most: int) -> Iterator[int]:
        if len(prompt) >= self.room:
            raise ValueError(
                f"the conversation has {len(prompt)} tokens, and the model's limit is {self.room}"
            )
        generator: Any = self.generator
        known = [] if generator is None else generator.get_sequence(0).tolist()
        if not known or len(known) >= len(prompt) or prompt[: len(known)] != known:
            self.generator = generator = None  # so that two caches are never held
            self.generator = generator = genai().Generator(self.model, self.settings)
            known = []
        generator.append_tokens(prompt[len(known) :])
        for _ in range(min(most, self.room - len(prompt))):
            generator.generate_next_token()
            if generator.is_done():
                return
            yield int(generator.get_next_tokens()[0])
        # This puts the last token into the cache, which the next `append_tokens` would skip.
        generator.get_logits()


class Paged:
    """Generates through genai's Engine, which a model with a paged cache needs."""

    def __init__(self, model: Any) -> None:
        self.engine = genai().Engine(model)

    def answer(self, prompt: list[int], most: int) -> Iterator[int]:
        og, request, events = genai(), self.engine.create_request(), self.engine.create_event_buffer(16)
        turn = og.TurnOptions(request)
        turn.set_max_generated_tokens(min(most, 2**31 - 1))
        try:
            request.begin_turn(prompt, turn)
            while self.engine.has_pending_requests():
                for event in self.engine.run(events):
                    if event.flags & (og.EngineEventFlags.FAILED | og.EngineEventFlags.CAPACITY_BLOCKED):
                        raise RuntimeError(
                            f"genai stopped with {event.error_code}; the cache may need more num_blocks"
                        )
                    if event.flags & og.EngineEventFlags.TOKEN:
                        yield int(event.token)
        finally:
            request.close()


def _questions(prompt: str | None) -> Iterator[str]:
    if prompt is not None:
        yield prompt
        return
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def _stream(tokens: Iterator[int], decoder: Any, shows: bool) -> dict[str, Any]:
    """A model's control characters are shown as escapes, so that they cannot drive the terminal."""
    pieces, times = [], [time.perf_counter()]
    for token in tokens:
        times.append(time.perf_counter())
        pieces.append(decoder.decode(token))
        if shows:
            print(
                "".join(
                    ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c
                    for c in pieces[-1]
                ),
                end="",
                flush=True,
            )
    return {
        "text": "".join(pieces),
        "tokens": len(pieces),
        "first_token_seconds": times[1] - times[0] if pieces else None,
        "tokens_per_second": (len(pieces) - 1) / (times[-1] - times[1]) if len(pieces) > 1 else None,
    }


def _report(answer: dict[str, Any]) -> None:
    print(flush=True)
    parts = [f"{answer['tokens']} token{'s' * (answer['tokens'] != 1)}"]
    if answer["first_token_seconds"]:
        parts.append(f"the first after {answer['first_token_seconds']:.2f} s")
    if answer["tokens_per_second"]:
        parts.append(f"then {answer['tokens_per_second']:.1f} tokens a second")
    common.progress(f"[{', '.join(parts)}]")


def run(arguments: argparse.Namespace) -> int:
    folder = find_folder(arguments.folder)
    model = genai_model(folder, **common.options_that_compute(arguments))
    tokenizer, speaker = genai().Tokenizer(model), Dense(model) if paging(folder) is None else Paged(model)
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    try:
        for question in _questions(arguments.prompt):
            messages.append({"role": "user", "content": question})
            prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages))).tolist()
            tokens = speaker.answer(prompt, arguments.max_tokens)
            answer = _stream(tokens, tokenizer.create_stream(), not arguments.json)
            messages.append({"role": "assistant", "content": answer["text"]})
            (common.print_json if arguments.json else _report)(answer)
    except KeyboardInterrupt:
        print()
        return 130
    return 0
