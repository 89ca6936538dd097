"""Serves the page of `play` on loopback. The browser keeps the time, and asks for each step."""

import json
import logging
import re
import secrets
import threading
from collections import OrderedDict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from procgen_kit.config.games import (
    FRAMES_PER_SECOND,
    GAMES,
    MAX_LEVEL,
    MOVE_NAMES,
    SPECIAL_KEYS,
    action_name,
)
from procgen_kit.play.session import Session
from procgen_kit.reporting.html import render
from procgen_kit.scoring.policy import Policy, load_policy
from procgen_kit.system.errors import Refused, describe

log = logging.getLogger(__name__)
MAX_SESSIONS = 8  # one for each open tab


class PlayServer(ThreadingTCPServer):  # HTTPServer would look up this host's name
    allow_reuse_address = daemon_threads = True

    def __init__(self, game: str, mode: str, level: int | None, against: Path | None, port: int) -> None:
        self.policy: Policy | None = load_policy(against) if against else None
        if self.policy and not self.policy.trained.games:
            raise Refused(
                f"--against {against}: it was trained on {self.policy.trained.env}, not on Procgen."
            )
        if self.policy and game not in self.policy.trained.games:
            log.info("The agent was trained on %s, not on %s.", self.policy.trained.game, game)
        own = self.policy.trained.config.env_config if self.policy else {}  # so both see what it trained on
        self.env_config = {**own, "env_name": game, "distribution_mode": mode}
        self.sessions = OrderedDict[str, Session]()
        self.lock = threading.Lock()
        Session(self.env_config, level or 0, self.policy)  # bad options are refused here, not in the page
        first = len(MOVE_NAMES)
        special = {SPECIAL_KEYS[action - first]: action for action in GAMES[game].actions if action >= first}
        keys = {key: action_name([game], action) for key, action in special.items()}
        settings = {"level": level, "special": special, "fps": FRAMES_PER_SECOND}
        script = Path(__file__).with_name("play.js").read_text(encoding="utf-8")
        self.page = render(
            "play.html", game=game, mode=mode, against=against, keys=keys, settings=settings, script=script
        )
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise Refused(
                f"Cannot listen on port {port} ({error.strerror}). Choose another --port."
            ) from None
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/"

    def answer(self, path: str, query: dict[str, str]) -> dict[str, Any]:
        with self.lock:
            if path == "/start":
                level = _level(query["level"]) if query.get("level") else secrets.randbelow(MAX_LEVEL)
                name = secrets.token_hex(8)
                self.sessions[name] = Session(self.env_config, level, self.policy)
                while len(self.sessions) > MAX_SESSIONS:
                    self.sessions.popitem(last=False)
            elif (name := query["session"]) in self.sessions:
                self.sessions[name].step(int(query["action"]))
            else:
                raise ValueError("This game has expired. Start the level again.")
            return {"session": name, **self.sessions[name].state()}


def _level(text: str) -> int:
    """A browser's number box also takes `1e3` and `7.0`."""
    with suppress(ValueError):
        if float(text).is_integer() and 0 <= float(text) <= MAX_LEVEL:
            return int(float(text))
    raise ValueError(f"A level is a whole number from 0 to {MAX_LEVEL}.")


class _Handler(BaseHTTPRequestHandler):
    server: PlayServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parse_request(self) -> bool:
        """Another site could point a name of its own at this machine, and then read the answers."""
        if not super().parse_request():
            return False
        if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", self.headers.get("Host", "")):
            self.close_connection = True
            self._send(403, f"Open {self.server.url}", "text/plain")
            return False
        return True

    def do_GET(self) -> None:
        if urlsplit(self.path).path == "/":
            self._send(200, self.server.page, "text/html")
        else:
            self._send(404, "There is no such page.", "text/plain")

    def do_POST(self) -> None:
        address = urlsplit(self.path)
        try:
            if not self.headers["X-Play"]:  # a page of another site cannot add a header
                raise ValueError("Use the page.")
            status = 200
            answer = self.server.answer(address.path, dict(parse_qsl(address.query)))
        except Exception as error:
            status = 400
            answer = {"error": str(error) if isinstance(error, ValueError) else describe(error)}
        self._send(status, json.dumps(answer), "application/json")

    def log_message(self, *_: Any) -> None:
        pass

    def _send(self, status: int, text: str, kind: str) -> None:
        content = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
