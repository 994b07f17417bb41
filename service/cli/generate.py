"""`twinfer generate`"""

import contextlib
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from twinfer.service.cli import options
from twinfer.service.cli.terminal import complain, print_json, progress_bar
from twinfer.service.cli.workers import add_environments

if TYPE_CHECKING:
    from twinfer.runtime.generation.messages import NewTokens, Poll

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="An export folder, or the .xml in it.", exists=True)],
    prompt: Annotated[str | None, Option("--prompt", "-p", help="By default, it is read from standard input.")] = None,
    system: Annotated[str | None, Option(help="A system message, to go before the prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    device: options.Device = "CPU",
    max_tokens: Annotated[int | None, Option(help="By default, up to the end of the context.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_p: Annotated[float | None, Option(help="Draw among the likeliest tokens that add up to this.")] = None,
    top_k: Annotated[int | None, Option(help="Draw among this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. Repeat it.")] = None,
    timeout: Annotated[float, Option(min=0, help="Seconds that a token gets, compiling included.")] = options.TIMEOUT,
    as_json: Annotated[bool, Option("--json", help="Print JSON at the end, in place of streaming.")] = False,
    environments: options.Environments = None,
) -> None:
    """Stream a language model's answer to a prompt."""
    from twinfer.runtime.analysis.signature import Signature
    from twinfer.runtime.devices.catalog import DeviceId
    from twinfer.runtime.errors import TwinferError
    from twinfer.runtime.generation.ports import TextTask, needs_whole_prompt
    from twinfer.runtime.generation.text_model import TextModel
    from twinfer.runtime.workers import Call, ModelFiles, Request, Worker
    from twinfer.service.models.folders import VersionFiles

    add_environments(environments)
    target = DeviceId.parse(device)
    xml, weights, _ = VersionFiles.at(folder).pair
    files = ModelFiles(xml, weights)
    graph = files.read()
    model = TextModel(xml.parent, Signature.of(graph), needs_whole_prompt(graph))
    model.require(TextTask.GENERATION)
    for warning in (*graph.warnings, *model.warnings):
        complain("warning", warning)
    del graph

    prompt = sys.stdin.read().removesuffix("\n") if prompt is None else prompt
    if raw and system is not None:
        raise BadParameter("it needs the chat template, which --raw leaves out", param_hint="--system")
    is_chat = system is not None or (not raw and model.template is not None)
    contents = {"system": system, "user": prompt}
    messages = [{"role": role, "content": content} for role, content in contents.items() if content is not None]
    tokens = model.encode_chat(messages) if is_chat else model.encode(prompt, "prompt").ids
    sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    generation = model.start(tokens, is_chat=is_chat, max_tokens=max_tokens, stop=stop or None, **sampling)

    def ask(poll: "Poll") -> "NewTokens":
        call = Call([], time.monotonic() + timeout, poll=poll)
        (outcome,) = worker.ask(Request("run", call.deadline, target, files, calls=[call]))
        if isinstance(outcome, TwinferError):
            raise outcome
        return outcome.new_tokens

    with contextlib.closing(Worker()) as worker:
        with progress_bar("compiling") as progress:
            worker.load(target, files, timeout, progress)
        answered_by = worker.describe(target).id + target.suffix
        answer = "".join(piece if as_json else _show(piece) for piece in generation.stream(ask))
    last = generation.latest
    assert last is not None
    if last.warning:
        complain("warning", last.warning)
    if as_json:
        counts = {"prompt_tokens": generation.prompt_length, "completion_tokens": generation.answer_length}
        facts = {"device": answered_by, "engine": last.engine, "fallback_layers": last.fallback_layers}
        return print_json({"text": answer, "finish_reason": generation.finish_reason, **counts, **facts})
    print()
    if last.fallback_layers:
        complain("warning", f"the reference computed {last.fallback_layers} layers in the device's place")
    return None


def _show(piece: str) -> str:
    """Print a piece of the answer and return it. A model's control characters may not drive a terminal."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], piece) if sys.stdout.isatty() else piece
    print(shown, end="", flush=True)
    return piece
