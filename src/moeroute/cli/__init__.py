"""The `moeroute` command."""

import typer

from moeroute.cli import bench, check, demo, generate

app = typer.Typer(
    help="Mixture-of-Experts routing for PyTorch: see it run, check it and time it on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,
)
for command in (demo.demo, generate.generate, check.check, bench.bench):
    app.command()(command)
