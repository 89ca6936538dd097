"""The pages. They need no outside asset, and their one script only keeps them up to date."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse

from procgen_kit.competition.rounds import Round
from procgen_kit.config.games import GameName
from procgen_kit.report.html import render
from procgen_kit.server.api import Id, find, read_log, view
from procgen_kit.server.store import Store

NEWEST, PAGE_ROWS = 20, 50
MAX_FORM_BYTES = 1000
LOG_BYTES = 200_000
COOKIE = "procgen_kit_token"
Page = Annotated[int, Query(ge=1, le=10**6)]
_REFUSALS = {
    "wrong": (401, "That token is wrong or revoked."),
    "other": (403, "That token is another team's."),
}


def routes(store: Store, round_: Round) -> APIRouter:
    pages = APIRouter(default_response_class=HTMLResponse)

    def visitor(request: Request) -> str | None:
        return store.team_of(request.cookies[COOKIE]) if COOKIE in request.cookies else None

    def paged(page: int, count: int) -> dict[str, int]:
        last = max(1, -(-count // PAGE_ROWS))
        if page > last:
            raise HTTPException(404, f"This list has only {last} page(s).")
        return {"page": page, "last_page": last}

    def listed(rows: int, skip: int = 0, team: str | None = None) -> dict[str, Any]:
        waiting = store.queue()
        places = {submission: place for place, submission in enumerate(waiting)}
        return {"submissions": store.newest(rows, skip, team), "ahead": places, "busy": bool(waiting)}

    @pages.get("/")
    def leaderboard(request: Request, page: Page = 1) -> str:
        skip, final = (page - 1) * PAGE_ROWS, store.final_ranking() or []
        return render(
            "leaderboard.html",
            root="",
            round=round_,
            address=shlex.quote(str(request.base_url).rstrip("/")),
            final=final[skip : skip + PAGE_ROWS],
            teams=store.leaderboard(PAGE_ROWS, skip),
            **paged(page, store.ranked_teams()),
            **listed(NEWEST),
        )

    @pages.get("/submissions")
    def submissions(page: Page = 1, team: str | None = None) -> str:
        """A team's name may be any text, so it is no part of the path."""
        if team is not None and (team := store.known_team(team)) is None:
            raise HTTPException(404, "There is no such team.")
        rows = listed(PAGE_ROWS, (page - 1) * PAGE_ROWS, team)
        return render("submissions.html", root="", team=team, **paged(page, store.count(team)), **rows)

    @pages.get("/submissions/{submission}")
    def one(request: Request, submission: Id, token: str = "") -> Response:
        team = visitor(request)
        shown = view(store, find(store, submission, team), team)
        status, refusal = _REFUSALS.get(token, (200, ""))
        log = (
            read_log(store, submission, -LOG_BYTES).decode(errors="replace")
            if team == shown["team"]
            else None
        )
        busy = shown["status"] in ("queued", "running")
        return HTMLResponse(
            render("submission.html", root="../", s=shown, log=log, refusal=refusal, busy=busy), status
        )

    @pages.post("/submissions/{submission}")
    async def sign_in(request: Request, submission: Id) -> Response:
        """The token comes in a form and stays in a cookie, so it is in no address bar or proxy's log."""
        body = b""
        async for block in request.stream():
            body = (body + block)[:MAX_FORM_BYTES]
        form = parse_qs(body.decode(errors="replace"))
        token = form.get("token", [""])[0].strip()
        team, row = await run_in_threadpool(lambda: (store.team_of(token), store.submission(submission)))
        refusal = "wrong" if team is None else "" if row and row["team"] == team else "other"
        # A redirect leaves no form in the history, so Back and reloading work.
        response = RedirectResponse(
            f"{submission}{f'?token={refusal}' if refusal and 'forget' not in form else ''}", 303
        )
        if "forget" in form:
            response.delete_cookie(COOKIE)
        elif not refusal:
            response.set_cookie(
                COOKIE, token, httponly=True, samesite="strict", secure=request.url.scheme == "https"
            )
        return response

    @pages.get("/submissions/{submission}/{game}/{picture}")
    def picture(
        request: Request, submission: Id, game: GameName, picture: Literal["curve.png", "clip.gif"]
    ) -> Response:
        find(store, submission, visitor(request))
        path = store.evaluation(submission) / game / picture
        if not path.is_file():
            raise HTTPException(404, "There is no such picture.")
        return FileResponse(path)

    @pages.get("/live.js")
    def script() -> Response:
        return FileResponse(Path(__file__).with_name("live.js"), media_type="text/javascript")

    return pages
