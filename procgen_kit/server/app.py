"""Starts the server: HTTP in a thread, and the queue in the main one, where signals arrive."""

import logging
import shutil
import socket
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from procgen_kit.competition import image
from procgen_kit.competition.engine import has_gpu, slots_for
from procgen_kit.competition.rounds import Round, load_round
from procgen_kit.config.checking import as_data
from procgen_kit.envs.procgen import require_qt
from procgen_kit.reporting.html import render
from procgen_kit.server import api, pages
from procgen_kit.server.archive import TooLarge
from procgen_kit.server.scheduler import Scheduler
from procgen_kit.server.store import BadToken, OverQuota, Store
from procgen_kit.system.errors import DISK_FULL, Refused
from procgen_kit.system.locks import locked

log = logging.getLogger(__name__)
HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; form-action 'self'; "
        "script-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]


def serve(data: Path, host: str, port: int, round_name: str | None, per_day: int, jobs: int = 1) -> None:
    asked = load_round(round_name) if round_name else None
    require_qt()
    store = Store(data)
    with (
        locked(data, "Stop that server, or choose another --data."),
        _listen(host, port) as listener,
        closing(store.connect()) as held,
    ):
        held.execute(
            "PRAGMA user_version"
        ).fetchall()  # keeps SQLite's index file, so a full disk can be read
        round_ = asked or store.round() or load_round("smoke")
        slots = slots_for(jobs, round_)
        _check_engine(round_)
        settle_round(store, round_)
        scheduler = Scheduler(store, slots)
        app = make_app(store, round_, per_day, scheduler.wake.set)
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
            scheduler.run()
        server.should_exit = True
        thread.join()
    log.info("Stopped. Any unfinished evaluation goes on at the next start.")


def settle_round(store: Store, round_: Round) -> None:
    """A data folder keeps to one round, so that its scores stay comparable."""
    stored = store.round() or round_
    changed = [key for key, value in round_.scoring().items() if stored.scoring()[key] != value]
    if changed and store.submission(1):
        raise Refused(
            f"{store.root} holds submissions to the round {stored.name}, and this round differs in "
            f"{', '.join(changed)}. Leave out --round, or choose another --data."
        )
    store.set_setting("round", {"name": round_.name, "keys": as_data(round_)})


def make_app(store: Store, round_: Round, per_day: int, on_queued: Callable[[], None]) -> FastAPI:
    shutil.rmtree(store.root / "scratch", ignore_errors=True)
    (store.root / "scratch").mkdir()
    app = FastAPI(openapi_url=None)
    app.include_router(api.routes(store, round_, per_day, on_queued))
    app.include_router(pages.routes(store, round_, per_day))

    async def explain(request: Request, error: Exception) -> Response:
        for_programs = request.url.path.startswith("/api/")
        if isinstance(error, RequestValidationError):
            if for_programs:
                return await request_validation_exception_handler(request, error)
            error = HTTPException(404, "There is no such page. Check the address.")
        answer = _as_http(error, store)
        if for_programs:
            return JSONResponse({"detail": answer.detail}, answer.status_code, answer.headers)
        return HTMLResponse(render("error.html", message=answer.detail), answer.status_code)

    for kind in (HTTPException, RequestValidationError, Refused, ClientDisconnect, OSError, sqlite3.Error):
        app.add_exception_handler(kind, explain)
    return app


def _as_http(error: Exception, store: Store) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, BadToken):
        return HTTPException(401, str(error), {"WWW-Authenticate": "Bearer"})
    if not isinstance(error, OSError | sqlite3.Error):
        return HTTPException(
            413 if isinstance(error, TooLarge) else 429 if isinstance(error, OverQuota) else 400, str(error)
        )
    log.warning("A request failed in %s: %s", store.root, error)
    if (
        getattr(error, "errno", None) in DISK_FULL
        or "is full" in str(error)
        or shutil.disk_usage(store.root).free < 2**20
    ):
        return HTTPException(
            507, "The server's disk is full, so nothing was stored. Tell the organisers, then submit again."
        )
    return HTTPException(500, "The server could not use its data. Tell the organisers.")


def _check_engine(round_: Round) -> None:
    with ExitStack() as stack:
        try:
            client = stack.enter_context(image.connect())
        except Refused as refusal:
            return log.warning("%s Until then, submissions are queued.", refusal)
        if round_.gpu and not has_gpu(client, round_):
            log.warning("The round asks for a GPU, and this machine has none. Submissions train on the CPU.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise Refused(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None
