"""`hotset serve`: answers requests over HTTP."""

from typing import Annotated, Any

import typer

from hotset.cli.flags import ModelFlag, model_or_default, with_flags
from hotset.engine.config import Config, Sampling
from hotset.engine.options import checked, number, whole


@with_flags(Sampling, Config)
def serve(
    model: ModelFlag = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs --api-key or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[str, typer.Option(metavar="N", help="0 takes any that is free.")] = "8080",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="HOTSET_API_KEY", help="What every request must carry.")
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let anyone who can connect use the model.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name by which clients reach this machine.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A site whose pages may call the server.")
    ] = None,
    drain: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long open requests may go on after SIGTERM.")
    ] = "30",
    no_parse_special: Annotated[
        bool, typer.Option("--no-parse-special", help="Read control tokens in a raw prompt as plain text.")
    ] = False,
    **options: Any,
) -> None:
    """Answer OpenAI's and Anthropic's APIs over HTTP."""
    from hotset.llm import LLM
    from hotset.server import process
    from hotset.server.http.allowed import listening_host
    from hotset.server.http.guard import Access

    host = listening_host(host)
    access = Access.from_flags(host, api_key, no_auth, allow_host or (), allow_origin or ())
    seconds = checked("--drain", drain, number(0, 86400))
    with (
        process.bind(host, checked("--port", port, whole(0, 65535))) as listener,
        LLM(model_or_default(model), **options) as llm,
    ):
        process.serve(llm, listener, access, seconds, parse_special=not no_parse_special)
