"""`hotset serve`."""

import gc
import logging
import socket
import sys
from typing import Annotated, Any

import typer

from hotset.cli.flags import ModelFlag, model_or_default, with_flags
from hotset.engine.config import Config, Sampling
from hotset.engine.options import checked, one_of, whole
from hotset.host.errors import HotsetError

log = logging.getLogger(__name__)


@with_flags(Sampling, Config)
def serve(
    model: ModelFlag = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="A loopback address to listen on.")] = "127.0.0.1",
    port: Annotated[str, typer.Option(metavar="N", help="0 takes any that is free.")] = "8080",
    **options: Any,
) -> None:
    """Answer requests over HTTP."""
    import uvicorn

    from hotset.llm import LLM
    from hotset.server.app import make_app

    host = checked("--host", host, one_of("127.0.0.1", "localhost", "::1"))
    with (
        bind(host, checked("--port", port, whole(0, 65535))) as listener,
        LLM(model_or_default(model), **options) as llm,
    ):
        # When a round ends the engine needs the GIL back soon, and a full collection would hold it for many rounds.
        sys.setswitchinterval(2e-4)
        gc.freeze()
        listener.listen()
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        config = uvicorn.Config(make_app(llm), log_level="warning", lifespan="off", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is a quick refusal."""
    # asyncio turns off Nagle's algorithm only if the socket names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise HotsetError(f"Cannot listen on {host} port {port} ({error.strerror}). Choose another --port.") from error
    return listener
