"""The JSON routes, and what each caller may see."""

import os
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi import Path as InPath
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from procgen_kit import __version__
from procgen_kit.competition.evaluate import LOG
from procgen_kit.competition.manifest import NAME, read_manifest
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.submit import checked_name
from procgen_kit.competition.tree import MAX_ENTRIES, MAX_UNPACKED_BYTES, MAX_UPLOAD_BYTES
from procgen_kit.server import archive, final
from procgen_kit.server.store import BadToken, Row, Store
from procgen_kit.system.errors import Refused

Id = Annotated[int, InPath(ge=1, lt=2**63)]
MAX_DESCRIPTION = 500


def find(store: Store, submission: int, team: str | None, private: bool = False) -> Row:
    """A submission that `team` may see: its own, or, unless that is `private`, any that is not hidden."""
    row = store.submission(submission)
    if row is None or (row["hidden"] and team != row["team"]):
        raise HTTPException(404, f"There is no submission {submission}.")
    if private and team != row["team"]:
        raise HTTPException(403, "Logs and code are for the submission's own team only.")
    return row


def view(store: Store, row: Row, team: str | None) -> dict[str, Any]:
    """A submission as `team` may see it. A failure's reason quotes the log, so it is private too."""
    phases = store.phases(row["id"])
    result = row["result"]
    now = phases[-1] if phases and row["status"] == "running" else result
    waiting = store.queue() if row["status"] == "queued" else []
    in_final = next((each for each in final.ranking(store) or [] if each["id"] == row["id"]), None)
    if in_final and team == row["team"]:
        in_final |= final.failure_of(store, row["id"])
    return {
        **{key: row[key] for key in ("id", "team", "name", "description", "created", "status", "score")},
        "debug": bool(row["debug"]),
        "hidden": bool(row["hidden"]),
        "ahead": waiting.index(row["id"]) if row["id"] in waiting else 0,
        "phase": now.get("phase"),
        "game": now.get("game"),
        "phases": phases,
        "ci95": result.get("ci95"),
        "games": result.get("games", {}),
        "final": in_final,
        **({"reason": result["reason"]} if team == row["team"] and "reason" in result else {}),
    }


def read_log(store: Store, submission: int, offset: int = 0) -> bytes:
    """A negative `offset` counts from the end."""
    try:
        with (store.evaluation(submission) / LOG).open("rb") as file:
            file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
            return file.read()
    except FileNotFoundError:
        return b""


def routes(store: Store, round_: Round, per_day: int, on_queued: Callable[[], None]) -> APIRouter:
    api = APIRouter(prefix="/api")

    def token_of(request: Request) -> str:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""

    def member(request: Request) -> str:
        if (team := store.team_of(token_of(request))) is None:
            raise BadToken
        return team

    def check_open() -> None:
        if reason := round_.closed_reason():
            raise HTTPException(403, reason)

    def visitor(request: Request) -> str | None:
        return member(request) if "authorization" in request.headers else None

    def admit(request: Request) -> str:
        """What can be refused before any of the body is read."""
        team = member(request)
        check_open()
        store.check_quota(team, per_day)
        _check_size(int(request.headers.get("content-length", 0)))
        return team

    def accept(team: str, token: str, name: str, upload: Path) -> dict[str, Any]:
        check_open()
        tree = archive.unpack(upload, upload.with_name("code"))
        if NAME not in tree.files:
            raise Refused(f"The archive has no {NAME} at its top. Pack the repository's own folder.")
        manifest, _ = read_manifest(tree)  # the evaluation reports its problems
        submission, duplicate = store.accept(
            upload,
            per_day,
            token,
            name=name,
            description=str(manifest.get("description", ""))[:MAX_DESCRIPTION]
            .encode(errors="replace")
            .decode(),
            digest=tree.digest(),
            debug=manifest.get("debug") is True,
        )
        on_queued()
        return {**view(store, find(store, submission, team), team), "duplicate": duplicate}

    @api.get("/health")
    def health(request: Request) -> dict[str, Any]:
        limits = {
            "upload_bytes": MAX_UPLOAD_BYTES,
            "unpacked_bytes": MAX_UNPACKED_BYTES,
            "files": MAX_ENTRIES,
            "per_day": per_day,
        }
        return {
            "ok": True,
            "version": __version__,
            "round": round_.name,
            "opens": round_.opens,
            "closes": round_.closes,
            "closed": round_.closed_reason(),
            "limits": limits,
            "team": visitor(request),
        }

    @api.post("/submissions")
    async def submit(request: Request, response: Response, name: str = "unnamed") -> dict[str, Any]:
        team = await run_in_threadpool(admit, request)
        name = checked_name(name, "submission")
        blocks = _limited(request.stream())
        try:
            with tempfile.TemporaryDirectory(dir=store.root / "scratch") as scratch:
                upload = Path(scratch, "upload")
                with upload.open("wb") as file:
                    async for block in blocks:
                        file.write(block)
                result = await run_in_threadpool(accept, team, token_of(request), name, upload)
        except OSError:
            async for _ in blocks:  # a client that is still sending would not read the answer
                pass
            raise
        response.status_code = 200 if result["duplicate"] else 201
        return result

    @api.get("/submissions/{submission}")
    def status(request: Request, submission: Id) -> dict[str, Any]:
        team = visitor(request)
        return view(store, find(store, submission, team), team)

    @api.get("/submissions/{submission}/log")
    def log(request: Request, submission: Id, offset: Annotated[int, Query(ge=0, le=2**40)] = 0) -> Response:
        find(store, submission, member(request), private=True)
        return Response(read_log(store, submission, offset), media_type="text/plain; charset=utf-8")

    @api.get("/submissions/{submission}/code")
    def code(request: Request, submission: Id) -> Response:
        find(store, submission, member(request), private=True)
        return FileResponse(store.archive(submission), filename=f"submission-{submission}.tar.gz")

    @api.get("/leaderboard")
    def leaderboard() -> dict[str, Any]:
        return {"round": round_.name, "teams": store.leaderboard(), "final": final.ranking(store)}

    return api


async def _limited(blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for block in blocks:
        _check_size(size := size + len(block))
        yield block


def _check_size(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        limit = MAX_UPLOAD_BYTES // 10**6
        raise archive.TooLarge(f"The upload is larger than {limit} MB. Leave some files out.")
