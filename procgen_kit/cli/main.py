"""The `procgen-kit` command."""

import typer

from procgen_kit.cli import doctor, scaling, scoring, server, submission, training
from procgen_kit.cli.output import command

app = typer.Typer(
    help="Train, score and submit Procgen agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (
    training.quickstart,
    training.train,
    scoring.rollout,
    scoring.inspect,
    scoring.play,
    scoring.export,
    scoring.report,
    doctor.doctor,
    scaling.tune,
    scaling.sweep,
    submission.validate,
    submission.build,
    submission.evaluate,
    submission.submit,
    server.status,
    server.serve,
    submission.init,
):
    app.command()(command(function))
token = typer.Typer(help="Give and end teams' tokens for the server.", no_args_is_help=True)
token.command()(command(server.add))
token.command()(command(server.revoke))
app.add_typer(token, name="token")
admin = typer.Typer(help="Run an event on the server, also while it is serving.", no_args_is_help=True)
for action in (server.retry, server.cancel, server.hide, server.export, server.final):
    admin.command()(command(action))
app.add_typer(admin, name="admin")


def main() -> None:
    app(prog_name="procgen-kit")
