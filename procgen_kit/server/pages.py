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
from procgen_kit.reporting.html import render
from procgen_kit.server import final
from procgen_kit.server.api import Id, find, read_log, view
from procgen_kit.server.store import Store

NEWEST = 20
PAGE_ROWS = 50
MAX_FORM_BYTES = 1000
LOG_BYTES = 200_000
BUSY_SECONDS = 3  # between a page's refreshes while work is under way
COOKIE = "procgen_kit_token"
Page = Annotated[int, Query(ge=1, le=10**6)]
_REFUSALS = {
    "wrong": (401, "That token is wrong or revoked."),
    "other": (403, "That token is another team's."),
}


def routes(store: Store, round_: Round, per_day: int) -> APIRouter:
    pages = APIRouter(default_response_class=HTMLResponse)

    def visitor(request: Request) -> str | None:
        return store.team_of(request.cookies[COOKIE]) if COOKIE in request.cookies else None

    def paged(page: int, count: int) -> dict[str, int]:
        last = max(1, -(-count // PAGE_ROWS))
        if page > last:
            raise HTTPException(404, f"This list has only {last} page(s).")
        return {"page": page, "last_page": last}

    def listed(rows: int, skip: int = 0, team: str | None = None, is_own: bool = False) -> dict[str, Any]:
        waiting = store.queue()
        places = {submission: place for place, submission in enumerate(waiting)}
        # An idle page looks again when the round opens or closes.
        waits = [round_.seconds_until("opens"), round_.seconds_until("closes"), BUSY_SECONDS * bool(waiting)]
        refresh = min((seconds for seconds in waits if seconds and seconds > 0), default=None)
        return {"submissions": store.newest(rows, skip, team, is_own), "ahead": places, "refresh": refresh}

    @pages.get("/")
    def leaderboard(request: Request, page: Page = 1) -> str:
        skip = (page - 1) * PAGE_ROWS
        return render(
            "leaderboard.html",
            root="",
            round=round_,
            address=shlex.quote(str(request.base_url).rstrip("/")),
            per_day=per_day,
            final=(final.ranking(store) or [])[skip : skip + PAGE_ROWS],
            withheld=final.why_withheld(store),
            teams=store.leaderboard(PAGE_ROWS, skip),
            **paged(page, store.ranked_teams()),
            **listed(NEWEST),
        )

    @pages.get("/submissions")
    def submissions(request: Request, page: Page = 1, team: str | None = None) -> str:
        """A team's name may be any text, so it is no part of the path."""
        if team is not None and (team := store.known_team(team)) is None:
            raise HTTPException(404, "There is no such team.")
        is_own = team is not None and team == visitor(request)
        rows = listed(PAGE_ROWS, (page - 1) * PAGE_ROWS, team, is_own)
        return render(
            "submissions.html", root="", team=team, **paged(page, store.count(team, is_own)), **rows
        )

    @pages.get("/submissions/{submission}")
    def one(request: Request, submission: Id, token: str = "") -> Response:
        team = visitor(request)
        (status, refusal) = _REFUSALS.get(token, (200, ""))
        try:
            shown = view(store, find(store, submission, team), team)
        except HTTPException:  # the same page whether it is hidden or there is none
            return HTMLResponse(
                render("not_found.html", root="../", id=submission, refusal=refusal, refresh=None), 404
            )
        log = read_log(store, submission, -LOG_BYTES - 1) if team == shown["team"] else None
        page = render(
            "submission.html",
            root="../",
            s=shown,
            log=None if log is None else log[-LOG_BYTES:].decode(errors="replace"),
            log_limit=LOG_BYTES if len(log or b"") > LOG_BYTES else None,
            refusal=refusal,
            refresh=BUSY_SECONDS if shown["status"] in ("queued", "running") else None,
        )
        return HTMLResponse(page, status)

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
