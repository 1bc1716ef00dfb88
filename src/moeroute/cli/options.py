"""The option that every command takes."""

import re
from typing import Annotated

import torch
import typer


def _select_device(name: str) -> str:
    """Also makes a GPU the current one, since timing uses the current device's streams."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise typer.BadParameter(f"must be cpu, cuda or cuda:N, but was {name!r}")
    if name != "cpu":
        index, count = torch.device(name).index or 0, torch.cuda.device_count()
        if index >= count:
            raise typer.BadParameter(f"there is no {name}: PyTorch sees {count} CUDA devices")
        torch.cuda.set_device(index)
    return name


Device = Annotated[str, typer.Option(metavar="NAME", callback=_select_device, help="cpu, cuda or cuda:N.")]
