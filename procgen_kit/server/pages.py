"""The pages. They need no outside asset, and their one script only keeps them up to date."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, urlencode

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse

from procgen_kit.competition.evaluate import PUBLIC_CLIP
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
REFRESH_SECONDS = 3  # an organiser may hide a submission or undo a final at any time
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

    def paged(page: int, count: int) -> dict[str, Any]:
        last = max(1, -(-count // PAGE_ROWS))
        if page > last:
            raise HTTPException(404, f"This list has only {last} page(s).")
        return {"page": page, "last_page": last}

    def listed(rows: int, skip: int = 0, team: str | None = None, is_own: bool = False) -> dict[str, Any]:
        waiting = store.queue()
        places = {submission: place for place, submission in enumerate(waiting)}
        return {"submissions": store.newest(rows, skip, team, is_own), "ahead": places}

    def page_for(request: Request, template: str, root: str = "", **values: Any) -> str:
        return render(template, root=root, visitor=visitor(request), refresh=REFRESH_SECONDS, **values)

    async def token_in(request: Request) -> str | None:
        """The token comes in a form and stays in a cookie, so it is in no address bar or proxy's log.

        None if the form signs out.
        """
        body = b""
        async for block in request.stream():
            body = (body + block)[:MAX_FORM_BYTES]
        form = parse_qs(body.decode(errors="replace"))
        return None if "forget" in form else form.get("token", [""])[0].strip()

    def redirect(request: Request, place: str, token: str | None) -> Response:
        """Signs in or out. A redirect leaves no form in the history, so Back and reloading work."""
        response = RedirectResponse(place, 303)
        if token is None:
            response.delete_cookie(COOKIE)
        else:
            response.set_cookie(
                COOKIE, token, httponly=True, samesite="strict", secure=request.url.scheme == "https"
            )
        return response

    @pages.get("/")
    def leaderboard(request: Request, page: Page = 1) -> str:
        skip = (page - 1) * PAGE_ROWS
        return page_for(
            request,
            "leaderboard.html",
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
        return page_for(
            request, "submissions.html", team=team, **paged(page, store.count(team, is_own)), **rows
        )

    @pages.get("/submissions/{submission}")
    def one(request: Request, submission: Id, token: str = "") -> Response:
        team = visitor(request)
        status, refusal = _REFUSALS.get(token, (200, ""))
        try:
            shown = view(store, find(store, submission, team), team)
        except HTTPException:  # the same page whether it is hidden or there is none
            return HTMLResponse(
                page_for(request, "not_found.html", "../", id=submission, refusal=refusal), 404
            )
        log = read_log(store, submission, -LOG_BYTES - 1) if team == shown["team"] else None
        page = page_for(
            request,
            "submission.html",
            "../",
            filmed=[
                game
                for game in shown["games"]
                if (store.evaluation(submission) / game / PUBLIC_CLIP).exists()
            ],
            s=shown,
            log=None if log is None else log[-LOG_BYTES:].decode(errors="replace"),
            log_limit=LOG_BYTES if len(log or b"") > LOG_BYTES else None,
            refusal=refusal,
        )
        return HTMLResponse(page, status)

    @pages.post("/submissions/{submission}")
    async def sign_in_for_submission(request: Request, submission: Id) -> Response:
        token = await token_in(request)
        if token is not None:
            team, row = await run_in_threadpool(lambda: (store.team_of(token), store.submission(submission)))
            if team is None:
                return RedirectResponse(f"{submission}?token=wrong", 303)
            if row and not row["hidden"] and row["team"] != team:
                return RedirectResponse(f"{submission}?token=other", 303)
        return redirect(request, str(submission), token)

    @pages.get("/sign-in")
    def sign_in_form(request: Request, token: str = "") -> Response:
        status, refusal = _REFUSALS.get(token, (200, ""))
        return HTMLResponse(page_for(request, "sign_in.html", refusal=refusal), status)

    @pages.post("/sign-in")
    async def sign_in(request: Request) -> Response:
        token = await token_in(request)
        if token is None:
            return redirect(request, "./", None)
        if (team := await run_in_threadpool(store.team_of, token)) is None:
            return RedirectResponse("sign-in?token=wrong", 303)
        return redirect(request, f"submissions?{urlencode({'team': team})}", token)

    @pages.get("/submissions/{submission}/{game}/{picture}")
    def picture(
        request: Request, submission: Id, game: GameName, picture: Literal["curve.png", "clip.gif"]
    ) -> Response:
        find(store, submission, visitor(request))
        path = store.evaluation(submission) / game / (PUBLIC_CLIP if picture == "clip.gif" else picture)
        if not path.is_file():
            raise HTTPException(404, "There is no such picture.")
        return FileResponse(path)

    @pages.get("/live.js")
    def script() -> Response:
        return FileResponse(Path(__file__).with_name("live.js"), media_type="text/javascript")

    return pages
