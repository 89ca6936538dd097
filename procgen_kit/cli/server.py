"""serve, token and status."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from procgen_kit import project
from procgen_kit.cli.output import Json, err, finish, interrupt_on_signals, out
from procgen_kit.cli.submission import follow_submission
from procgen_kit.errors import Refused

Data = Annotated[Path | None, typer.Option(metavar="DIR", help="The server's data. Default: server-data/.")]
Team = Annotated[str, typer.Argument(metavar="TEAM")]


def _folder(data: Path | None) -> Path:
    return data or project.code_roots()[0] / "server-data"


def serve(
    data: Data = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    round_name: Annotated[
        str | None, typer.Option("--round", metavar="NAME or FILE", help="Default: the last one, or smoke.")
    ] = None,
    per_day: Annotated[int, typer.Option(min=1, help="Submissions of one team in 24 hours.")] = 50,
) -> None:
    """Run an evaluation server with a leaderboard."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        pins = project.starter() / "requirements-server.txt"
        raise Refused(
            f"The server's libraries are missing. Use ./run.sh serve, or run: pip install -r {pins}"
        )
    from procgen_kit.server.app import serve

    interrupt_on_signals()
    serve(_folder(data), host, port, round_name, per_day)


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
    from procgen_kit.server.store import Store

    if not _folder(data).is_dir():
        raise Refused(f"There is no server data at {_folder(data)}. Check --data.")
    Store(_folder(data)).revoke_token(team)
    out.print(f"The token of {team} is revoked.")
    finish({"team": team, "revoked": True})


def status(
    submission: Annotated[int, typer.Argument(metavar="ID", min=1)],
    server: Annotated[str, typer.Option(metavar="URL", help="The server's address.")],
    follow: Annotated[bool, typer.Option("--follow", help="Wait for the score.")] = False,
    as_json: Json = False,
) -> None:
    """Show a submission's state, log and score."""
    from procgen_kit.competition.client import Client

    follow_submission(Client(server), submission, follow)
