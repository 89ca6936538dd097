"""Talks to an evaluation server."""

import codecs
import ipaddress
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from procgen_kit.competition.submit import checked_name, clean_commit, require_valid
from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Failed, Refused

log = logging.getLogger(__name__)
TOKEN_VARIABLE = "PROCGEN_KIT_TOKEN"
POLL_SECONDS = 1.0
PATIENCE_SECONDS = 300  # for a server that is restarting


class Unreachable(Failed):
    pass


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Client:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.token = os.environ.get(TOKEN_VARIABLE, "").strip()
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Refused(f"--server {url}: write a whole address, such as http://127.0.0.1:8000.")
        if not (self.token.isascii() and self.token.isprintable()):
            raise Refused(f"{TOKEN_VARIABLE} holds characters that no token has. Copy it again.")
        if self.token and parts.scheme == "http" and not _is_loopback(parts.hostname):
            raise Refused(
                f"--server {url}: your token would travel unencrypted. Ask the organisers for an https "
                "address, or reach the server through a tunnel, such as ssh -L 8000:127.0.0.1:8000 HOST."
            )
        # A proxy would see the token of a plain request, even of one for this machine.
        self.session = requests.Session()
        self.session.trust_env = parts.scheme == "https" or not self.token

    def submit(self, root: Path, name: str, dry_run: bool) -> dict[str, Any]:
        name = checked_name(name, "submission")
        commit = clean_commit(root)
        if not self.token:
            raise Refused(f"Set {TOKEN_VARIABLE} to the token that the organisers gave your team.")
        health = self._call("GET", "health").json()
        if health.get("closed"):
            raise Refused(health["closed"])
        with tempfile.TemporaryFile() as archive:
            tree = Tree.of_checkout(root)
            tree.write_archive(tree.sent(), archive, compressed=True)
            size = os.fstat(archive.fileno()).st_size
            limit = health["limits"]["upload_bytes"]
            if size > limit:
                raise Refused(f"The upload has {size / 1e6:.0f} MB, and the limit is {limit / 1e6:.0f} MB.")
            require_valid(root)
            if dry_run:
                return {"team": health["team"], "commit": commit, "submitted": False}
            return dict(self._call("POST", "submissions", params={"name": name}, data=archive).json())

    def status(self, submission: int, echo: Callable[[str], None], follow: bool) -> dict[str, Any]:
        """The submission's state. Its own team's log goes to `echo`."""
        team = self._call("GET", "health").json()["team"]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset = 0
        ahead = 0
        heard = time.monotonic()
        while True:
            try:
                state: dict[str, Any] = self._call("GET", f"submissions/{submission}").json()
                if team == state["team"]:
                    new = self._call(
                        "GET", f"submissions/{submission}/log", params={"offset": offset}
                    ).content
                    offset += len(new)
                    echo(decoder.decode(new))
            except Unreachable as error:
                if not follow or time.monotonic() - heard > PATIENCE_SECONDS:
                    raise Failed(f"{error} Pick it up again with: status {submission} --follow") from None
            else:
                if not follow or state["status"] in ("scored", "failed"):
                    return state
                if state["ahead"] not in (0, ahead):
                    log.info("Queued behind %d submission(s).", state["ahead"])
                ahead = state["ahead"]
                heard = time.monotonic()
            time.sleep(POLL_SECONDS)

    def _call(self, method: str, route: str, **options: Any) -> requests.Response:
        try:
            response = self.session.request(
                method,
                f"{self.url}/api/{route}",
                auth=self._sign,
                timeout=(10, 300),
                allow_redirects=False,
                **options,
            )
        except requests.RequestException as error:
            raise Unreachable(f"{self.url} does not answer ({type(error).__name__}).") from None
        if response.status_code >= 500 and response.status_code != 507:
            raise Unreachable(f"{self.url} answers with the error {response.status_code}.")
        is_json = response.headers.get("content-type", "").startswith("application/json")
        if response.status_code >= 300 or not (is_json or route.endswith("/log")):
            detail = (
                response.json().get("detail") if is_json else "Check that this is the server's own address."
            )
            raise Refused(f"{self.url} answers {response.status_code}: {detail}")
        return response

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token}"
        return request
