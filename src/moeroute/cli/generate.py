"""`moeroute generate`: a model's answer, with its speed, its memory and the load on its experts."""

import io
import re
import sys
import time
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.text import Text
from torch import Tensor

from moeroute.cli.options import Device
from moeroute.ops.quantization import FORMATS
from moeroute.runtime.errors import ArgumentError

_BARS = " ▁▂▃▄▅▆▇█"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WARM_UP_TOKENS = 32


def _check_format(name: str | None) -> str | None:
    if name not in (None, *FORMATS):
        raise typer.BadParameter(f"must be one of {', '.join(FORMATS)}, but was {name!r}")
    return name


def _format_option(what: str) -> Any:
    return typer.Option(metavar="FORMAT", callback=_check_format, help=f"For {what}: {', '.join(FORMATS)}.")


def generate(
    model: Annotated[str, typer.Argument(help="A repository on the Hugging Face hub, or a folder.")],
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Explain how a mixture-of-experts model works.",
    quantize: Annotated[str | None, _format_option("floating experts")] = None,
    quantize_dense: Annotated[str | None, _format_option("the other linear layers")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    device: Device = "cpu",
) -> None:
    """Stream a model's answer, then print its speed, memory and expert load."""
    try:
        import transformers

        from moeroute import hf
    except ImportError as error:
        raise typer.BadParameter(f"this command needs transformers: pip install 'moeroute[hf]' ({error})") from error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may say what the terminal's encoding cannot.
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(printable(f"cannot read the tokenizer of {model}: {error}")) from error
    ids, start = _encode(tokenizer, prompt).to(device), time.perf_counter()
    try:
        loaded = hf.load(model, quantize=quantize, quantize_dense=quantize_dense, trust_remote_code=False).to(device)
    except ArgumentError as error:
        raise typer.BadParameter(printable(str(error))) from error
    load_seconds = time.perf_counter() - start

    class Streamer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n\n" if stream_end else "", flush=True)

    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    load, speeds = timed_generation(loaded, ids, tokens, streamer)
    print(f"Loaded in {load_seconds:.1f} s. {speeds}\n{_memory_in_use(loaded)}")
    draw_loads(load)


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelt out, but for tabs and line ends."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text.replace("\r\n", "\n"))


def _encode(tokenizer: Any, prompt: str) -> Tensor:
    if not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise typer.BadParameter(f"must be some text, but was {prompt!r}", param_hint="--prompt")
    if tokenizer.chat_template is None:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    else:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    if ids.numel() == 0:
        raise typer.BadParameter("the model's tokenizer makes no tokens of the prompt: are its files missing?")
    return ids


class _Clock:
    """A streamer that notes when the prompt and each new token come, and passes them on."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.times = streamer, list[float]()

    def put(self, ids: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer is not None:
            self.streamer.put(ids)

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


class Speeds(NamedTuple):
    """Rates are in tokens a second. An answer of one token has none."""

    prompt_tokens: int
    prompt_rate: float
    answer_tokens: int
    answer_rate: float | None

    def __str__(self) -> str:
        answer = "token" if self.answer_rate is None else f"tokens at {self.answer_rate:.1f} tokens/s"
        prompt = f"Prompt: {self.prompt_tokens} tokens at {self.prompt_rate:.1f} tokens/s."
        return f"{prompt} Answer: {self.answer_tokens} {answer}."


def timed_generation(model: Any, ids: Tensor, tokens: int, streamer: Any = None) -> tuple[Tensor, Speeds]:
    """The expert load of the prompt and its greedy continuation, and the speed of each."""
    from moeroute.hf import record_routing

    def run(ids: Tensor, **options: Any) -> Tensor:
        greedy = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **greedy, **options)

    run(ids[:, :_WARM_UP_TOKENS], max_new_tokens=2, min_new_tokens=2)  # Compiles the kernels.
    with record_routing(model) as recording:
        run(ids, max_new_tokens=tokens, streamer=(clock := _Clock(streamer)))
    start, first, *later = clock.times
    answer_rate = len(later) / (later[-1] - first) if later else None
    return recording.load, Speeds(ids.shape[1], ids.shape[1] / (first - start), len(later) + 1, answer_rate)


def weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def peak_bytes(device: torch.device) -> int:
    """Of the device's memory, in this process so far. It is 0 for the CPU on Windows."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_in_use(model: Any) -> str:
    line, peak = f"Weights: {weight_bytes(model) / 1e9:.2f} GB.", peak_bytes(model.device)
    return f"{line} Peak {'GPU ' * (model.device.type == 'cuda')}memory: {peak / 1e9:.2f} GB." if peak else line


def draw_loads(loads: Tensor) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print("Expert load: a row per layer, a column per expert, then busiest / mean")
    for layer, load in enumerate(loads):
        heights = (load / load.max().clamp(min=1) * (len(_BARS) - 1)).ceil().int().tolist()
        bars = Text("".join(_BARS[height] for height in heights), "cyan")
        console.print(f"{layer:3}", bars, f"{load.max() / load.float().mean():.1f}x")
