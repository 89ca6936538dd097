"""The leaderboard and each submission's page. They need no script and no outside asset."""

from typing import Any, Literal
from urllib.parse import parse_qs

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse

from procgen_kit.competition.rounds import Round
from procgen_kit.config.games import GameName
from procgen_kit.report.html import render
from procgen_kit.server.api import Id, find, read_log, team_of, view
from procgen_kit.server.store import Store

NEWEST = 20
MAX_FORM_BYTES = 1000
LOG_BYTES = 200_000


def routes(store: Store, round_: Round) -> APIRouter:
    pages = APIRouter(default_response_class=HTMLResponse)

    def submission_page(submission: int, token: str | None) -> str:
        team = None if token is None else team_of(store, token)
        shown = view(store, find(store, submission, team), team)
        private: dict[str, Any] = {}
        if team:
            private["log"] = read_log(store, submission)[-LOG_BYTES:].decode(errors="replace")
        return render("submission.html", s=shown, **private)

    @pages.get("/")
    def leaderboard() -> str:
        return render(
            "leaderboard.html", round=round_, teams=store.leaderboard(), newest=store.newest(NEWEST)
        )

    @pages.get("/submissions/{submission}")
    def public(submission: Id) -> str:
        return submission_page(submission, None)

    @pages.post("/submissions/{submission}")
    async def with_log(request: Request, submission: Id) -> str:
        """The token comes in a form, so that it lands in no address bar and no proxy's log."""
        form = b""
        async for block in request.stream():
            if len(form := form + block) > MAX_FORM_BYTES:
                raise HTTPException(413, "That is too long to be a token.")
        token = parse_qs(form.decode(errors="replace")).get("token", [""])[0]
        return await run_in_threadpool(submission_page, submission, token)

    @pages.get("/submissions/{submission}/{game}/{picture}")
    def picture(submission: Id, game: GameName, picture: Literal["curve.png", "clip.gif"]) -> Response:
        path = store.evaluation(submission) / game / picture
        if not path.is_file():
            raise HTTPException(404, "There is no such picture.")
        return FileResponse(path)

    return pages
