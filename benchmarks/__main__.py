import typer

from benchmarks import SUITE
from edgefl.cli import bench, run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(bench.command_for(SUITE))
run(app, "python -m benchmarks")
