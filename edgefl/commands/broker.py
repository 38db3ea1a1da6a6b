"""`edgefl broker`."""

from typing import Annotated

import typer

app = typer.Typer(help="Run or check an MQTT broker.", no_args_is_help=True)


@app.command()
def run(
    port: Annotated[int, typer.Option(min=1, max=65_535, help="Port to listen on.")] = 1883,
    host: Annotated[
        str, typer.Option(help="Address to listen on; 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
) -> None:
    """Run the embedded broker until Ctrl-C. It has no TLS and asks for no password."""
    from edgefl.harness.brokers import serve_embedded
    from edgefl.transport.address import Address

    serve_embedded(port, host, lambda: typer.echo(f"Listening on {Address(host, port)}", err=True))


@app.callback()
def _group() -> None:
    pass
