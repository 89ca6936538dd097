"""Starts the server: HTTP in a thread, and the queue in the main one, where signals arrive."""

import logging
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from procgen_kit.competition import image
from procgen_kit.competition.rounds import Round, load_round
from procgen_kit.config.checking import as_data
from procgen_kit.envs.procgen import require_qt
from procgen_kit.errors import Refused
from procgen_kit.files import locked
from procgen_kit.report.html import render
from procgen_kit.server import api, pages
from procgen_kit.server.archive import TooLarge
from procgen_kit.server.store import OverQuota, Store
from procgen_kit.server.worker import Worker

log = logging.getLogger(__name__)
HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]


def serve(data: Path, host: str, port: int, round_name: str | None, per_day: int) -> None:
    asked = load_round(round_name) if round_name else None
    require_qt()
    store = Store(data)
    with locked(data, "Stop that server, or choose another --data."), _listen(host, port) as listener:
        round_ = settle_round(store, asked)
        try:
            with image.connect():
                pass
        except Refused as refusal:
            log.warning("%s Until then, submissions are queued.", refusal)
        worker = Worker(store, round_)
        app = make_app(store, round_, per_day, worker.wake.set)
        options: dict[str, Any] = {
            "log_level": "warning",
            "server_header": False,
            "timeout_graceful_shutdown": 5,
        }
        server = uvicorn.Server(uvicorn.Config(app, headers=HEADERS, **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info("Serving the round %s from %s at %s", round_.name, data, address)
        with suppress(KeyboardInterrupt):
            worker.run()
        server.should_exit = True
        thread.join()
    log.info("Stopped. Any unfinished evaluation goes on at the next start.")


def settle_round(store: Store, asked: Round | None) -> Round:
    """A data folder keeps to one round, so that its scores stay comparable."""
    stored = store.setting("round")
    if stored and asked is None:
        asked = Round(**stored["keys"])
        asked.name = stored["name"]
    round_ = asked or load_round("smoke")
    changed = [key for key, value in round_.scoring().items() if stored and stored["keys"][key] != value]
    if changed and store.newest(1):
        raise Refused(
            f"{store.root} holds submissions to the round {stored['name']}, and this round differs in "
            f"{', '.join(changed)}. Leave out --round, or choose another --data."
        )
    store.set_setting("round", {"name": round_.name, "keys": as_data(round_)})
    return round_


def make_app(store: Store, round_: Round, per_day: int, on_queued: Callable[[], None]) -> FastAPI:
    shutil.rmtree(store.root / "scratch", ignore_errors=True)
    (store.root / "scratch").mkdir()
    app = FastAPI(openapi_url=None)
    app.include_router(api.routes(store, round_.name, per_day, on_queued))
    app.include_router(pages.routes(store, round_))

    def explain(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            status = 413 if isinstance(error, TooLarge) else 429 if isinstance(error, OverQuota) else 400
            error = HTTPException(status, str(error))
        if request.url.path.startswith("/api/"):
            return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        return HTMLResponse(render("error.html", message=error.detail), error.status_code)

    for kind in (HTTPException, Refused, ClientDisconnect):
        app.add_exception_handler(kind, explain)
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise Refused(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None
