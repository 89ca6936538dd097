"""serve, token, admin and status."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from procgen_kit.cli.output import Json, err, finish, interrupt_on_signals, interval, out, print_table
from procgen_kit.cli.submission import echo, follow_submission
from procgen_kit.system import project
from procgen_kit.system.errors import Refused

if TYPE_CHECKING:
    from procgen_kit.server.store import Store

Id = Annotated[int, typer.Argument(metavar="ID", min=1, max=2**62)]
Data = Annotated[Path | None, typer.Option(metavar="DIR", help="The server's data. Default: server-data/.")]
Team = Annotated[str, typer.Argument(metavar="TEAM")]


def _folder(data: Path | None) -> Path:
    return data or project.code_roots()[0] / "server-data"


def _existing(data: Path | None) -> "Store":
    from procgen_kit.server.store import Store

    if not (_folder(data) / "server.db").is_file():
        raise Refused(f"There is no server data at {_folder(data)}. Check --data.")
    return Store(_folder(data))


def serve(
    data: Data = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    round_name: Annotated[
        str | None, typer.Option("--round", metavar="NAME or FILE", help="Default: the last one, or smoke.")
    ] = None,
    per_day: Annotated[int, typer.Option(min=1, help="Submissions of one team in 24 hours.")] = 50,
    jobs: Annotated[int, typer.Option(min=1, help="Evaluations that run side by side.")] = 1,
) -> None:
    """Run an evaluation server with a leaderboard."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise Refused(
            f"The server's libraries are missing. ./run.sh serve installs them. "
            f"{project.how_to_install('server')}"
        )
    from procgen_kit.server.app import serve

    interrupt_on_signals()
    serve(_folder(data), host, port, round_name, per_day, jobs)


def add(team: Team, data: Data = None, as_json: Json = False) -> None:
    """Make a team's token, and print it. Only its hash is kept."""
    from procgen_kit.server.store import Store

    token = Store(_folder(data)).add_token(team)
    err.print("This token is shown once. The team sets PROCGEN_KIT_TOKEN to it.")
    if not as_json:
        out.print(token)
    finish({"team": team, "token": token})


def revoke(team: Team, data: Data = None, as_json: Json = False) -> None:
    """End a team's token. Its submissions stay."""
    _existing(data).revoke_token(team)
    out.print(f"The token of {team} is revoked.")
    finish({"team": team, "revoked": True})


def retry(submission: Id, data: Data = None, as_json: Json = False) -> None:
    """Queue a failed or cancelled submission again."""
    _existing(data).retry(submission)
    out.print(f"Submission {submission} is queued again.")
    finish({"id": submission, "status": "queued"})


def cancel(submission: Id, data: Data = None, as_json: Json = False) -> None:
    """End a queued or running submission."""
    _existing(data).cancel(submission)
    out.print(f"Submission {submission} is cancelled. `admin retry` would queue it again.")
    finish({"id": submission, "status": "failed"})


def hide(
    submission: Id,
    undo: Annotated[bool, typer.Option("--undo", help="Show it again.")] = False,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Take a submission off the rankings, and off the pages of all but its own team."""
    from procgen_kit.server.final import why_withheld

    (store := _existing(data)).hide(submission, not undo)
    out.print(f"Submission {submission} is {'shown again' if undo else 'hidden'}.")
    if reason := why_withheld(store):
        err.print(f"The final ranking is not shown, since {reason}. Repeat `admin final`.", style="yellow")
    finish({"id": submission, "hidden": not undo})


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE")], data: Data = None, as_json: Json = False
) -> None:
    """Write every team and submission, with each game's score, as CSV."""
    from procgen_kit.server import admin

    rows = admin.export(_existing(data), file)
    out.print(f"Wrote {rows} row(s) to {file}.")
    finish({"output": str(file), "rows": rows})


def final(
    undo: Annotated[bool, typer.Option("--undo", help="Take the final ranking down.")] = False,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Score each team's best submission on new secret levels, and publish that ranking."""
    from procgen_kit.server.final import publish

    if undo:
        _existing(data).set_setting("final", None)
        out.print("No final ranking is published now.")
        return finish({"final": None})
    interrupt_on_signals()
    ranking = publish(_existing(data), echo)
    rows = [
        [
            str(row["rank"] or "-"),
            row["team"],
            str(row["id"]),
            interval(row, "score", 3) if row["rank"] else "failed",
        ]
        for row in ranking
    ]
    print_table(["rank", "team", "submission", "final score"], rows)
    failed = any(row["rank"] is None for row in ranking)
    out.print("The final ranking is published.")
    if failed:
        out.print("Repeat the command to try the failed ones again.")
    finish({"final": ranking}, int(failed))


def status(
    submission: Id,
    server: Annotated[str, typer.Option(metavar="URL", help="The server's address.")],
    follow: Annotated[bool, typer.Option("--follow", help="Wait for the score.")] = False,
    as_json: Json = False,
) -> None:
    """Show a submission's state, log and score."""
    from procgen_kit.competition.client import Client

    follow_submission(Client(server), submission, follow)
