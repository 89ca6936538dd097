"""The JSON routes, and what each caller may see."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi import Path as InPath
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from procgen_kit import __version__
from procgen_kit.competition.evaluate import LOG
from procgen_kit.competition.manifest import NAME, read_manifest
from procgen_kit.competition.submit import NAME_PATTERN
from procgen_kit.errors import Refused
from procgen_kit.server import archive
from procgen_kit.server.store import Row, Store

Id = Annotated[int, InPath(ge=1, lt=2**63)]
MAX_DESCRIPTION = 500


def team_of(store: Store, token: str) -> str:
    team = store.team_of(token.strip())
    if team is None:
        message = "The token is missing, wrong or revoked. Set PROCGEN_KIT_TOKEN to your team's token."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    return team


def find(store: Store, submission: int, owner: str | None = None) -> Row:
    """With `owner`, only that team's submission."""
    row = store.submission(submission)
    if row is None:
        raise HTTPException(404, f"There is no submission {submission}.")
    if owner is not None and owner != row["team"]:
        raise HTTPException(403, "Logs and code are for the submission's own team only.")
    return row


def view(store: Store, row: Row, team: str | None) -> dict[str, Any]:
    """A submission as `team` may see it. A failure's reason quotes the log, so it is private too."""
    phases, result = store.phases(row["id"]), row["result"]
    now = phases[-1] if phases and row["status"] == "running" else result
    return {
        **{key: row[key] for key in ("id", "team", "name", "description", "created", "status", "score")},
        "debug": bool(row["debug"]),
        "ahead": store.ahead_of(row["id"]) if row["status"] == "queued" else 0,
        "phase": now.get("phase"),
        "game": now.get("game"),
        "phases": phases,
        "ci95": result.get("ci95"),
        "games": result.get("games", {}),
        **({"reason": result["reason"]} if team == row["team"] and "reason" in result else {}),
    }


def read_log(store: Store, submission: int, offset: int = 0) -> bytes:
    try:
        with (store.evaluation(submission) / LOG).open("rb") as file:
            file.seek(offset)
            return file.read()
    except FileNotFoundError:
        return b""


def routes(store: Store, round_name: str, per_day: int, on_queued: Callable[[], None]) -> APIRouter:
    api = APIRouter(prefix="/api")

    def member(request: Request) -> str:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return team_of(store, token if scheme.lower() == "bearer" else "")

    def visitor(request: Request) -> str | None:
        return member(request) if "authorization" in request.headers else None

    def admit(request: Request) -> str:
        """What can be refused before any of the body is read."""
        team = member(request)
        store.check_quota(team, per_day)
        _check_size(int(request.headers.get("content-length", 0)))
        return team

    def accept(team: str, name: str, upload: Path) -> dict[str, Any]:
        tree = archive.unpack(upload, upload.with_name("code"))
        if NAME not in tree.files:
            raise Refused(f"The archive has no {NAME} at its top. Pack the repository's own folder.")
        manifest, _ = read_manifest(tree)  # the evaluation reports its problems
        submission, duplicate = store.accept(
            upload,
            per_day,
            team=team,
            name=name,
            description=str(manifest.get("description", ""))[:MAX_DESCRIPTION]
            .encode(errors="replace")
            .decode(),
            digest=tree.digest(),
            debug=manifest.get("debug") is True,
        )
        on_queued()
        return {**view(store, find(store, submission), team), "duplicate": duplicate}

    @api.get("/health")
    def health(request: Request) -> dict[str, Any]:
        limits = {
            "upload_bytes": archive.MAX_UPLOAD_BYTES,
            "unpacked_bytes": archive.MAX_UNPACKED_BYTES,
            "files": archive.MAX_ENTRIES,
            "per_day": per_day,
        }
        return {
            "ok": True,
            "version": __version__,
            "round": round_name,
            "limits": limits,
            "team": visitor(request),
        }

    @api.post("/submissions")
    async def submit(request: Request, response: Response, name: str = "unnamed") -> dict[str, Any]:
        team = await run_in_threadpool(admit, request)
        if not re.fullmatch(NAME_PATTERN, name):
            raise Refused("`name` takes up to 64 letters, digits, dots and dashes.")
        scratch = tempfile.TemporaryDirectory(dir=store.root / "scratch")
        try:
            upload = Path(scratch.name, "upload")
            with upload.open("wb") as file:
                async for block in request.stream():
                    _check_size(file.tell() + len(block))
                    file.write(block)
            result = await run_in_threadpool(accept, team, name, upload)
        finally:
            await run_in_threadpool(scratch.cleanup)
        response.status_code = 200 if result["duplicate"] else 201
        return result

    @api.get("/submissions/{submission}")
    def status(request: Request, submission: Id) -> dict[str, Any]:
        team = visitor(request)
        return view(store, find(store, submission), team)

    @api.get("/submissions/{submission}/log")
    def log(request: Request, submission: Id, offset: Annotated[int, Query(ge=0, le=2**40)] = 0) -> Response:
        find(store, submission, member(request))
        return Response(read_log(store, submission, offset), media_type="text/plain; charset=utf-8")

    @api.get("/submissions/{submission}/code")
    def code(request: Request, submission: Id) -> Response:
        find(store, submission, member(request))
        return FileResponse(store.archive(submission), filename=f"submission-{submission}.tar.gz")

    @api.get("/leaderboard")
    def leaderboard() -> dict[str, Any]:
        return {"round": round_name, "teams": store.leaderboard()}

    return api


def _check_size(size: int) -> None:
    if size > archive.MAX_UPLOAD_BYTES:
        limit = archive.MAX_UPLOAD_BYTES // 10**6
        raise archive.TooLarge(f"The upload is larger than {limit} MB. Leave some files out.")
