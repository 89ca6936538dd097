"""validate, build, evaluate, submit and init."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from procgen_kit.cli.output import (
    Json,
    err,
    finish,
    interrupt_on_signals,
    interval,
    out,
    print_table,
    printable,
)
from procgen_kit.competition.tree import Tree, require_root
from procgen_kit.system import project
from procgen_kit.system.errors import Problem, Refused

if TYPE_CHECKING:
    from procgen_kit.competition.client import Client

ROUND = typer.Option(
    "--round",
    metavar="NAME or FILE",
    help="smoke, sample-efficiency, generalization, all-games, or a YAML file.",
)


def echo(text: str) -> None:
    sys.stderr.write(printable(text))
    sys.stderr.flush()


def validate(
    static: Annotated[bool, typer.Option("--static", help="Run none of the submission's code.")] = False,
    round_name: Annotated[str | None, ROUND] = None,
    as_json: Json = False,
) -> None:
    """Check the submission, and report every problem with its fix."""
    from procgen_kit.cli.display import describe_speed
    from procgen_kit.competition.rounds import load_round
    from procgen_kit.competition.validate import validate

    report = validate(require_root(), static, load_round(round_name) if round_name else None)
    if report["experiment"]:
        under = f", under the round {report['round']}" if report["round"] else ""
        out.print(f"Checked {report['experiment']}, which run.sh names{under}.")
    if report["speed"]:
        out.print(describe_speed(report["speed"]))
    for problem in report["problems"]:
        style = "red" if problem["severity"] == "error" else "yellow"
        out.print(f"{problem['severity']} [{problem['code']}] {Problem(**problem)}", style=style)
    out.print("The submission is valid." if report["ok"] else "The submission is not valid.", style="bold")
    finish(report, 0 if report["ok"] else 1)


def build(
    base_image: Annotated[
        str | None, typer.Option(help="Default: $PROCGEN_KIT_BASE_IMAGE, or the Dockerfile's.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(help="Default: $PROCGEN_KIT_BUILD_NETWORK, or Docker's.")
    ] = None,
    torch_flavour: Annotated[
        str | None, typer.Option(help="Such as cpu or cu126. Default: $PROCGEN_KIT_TORCH_FLAVOUR.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Build the image from the files that git tracks, and check its versions against the pins."""
    from procgen_kit.competition import image

    tree = Tree.of_checkout(require_root())
    if missing := sorted({"Dockerfile", "requirements.txt"} - set(tree.in_image())):
        raise Refused(
            f"{' and '.join(missing)}: missing, or not tracked by git. Run `validate --static` for the fix."
        )
    tag = image.default_tag(tree)
    with image.connect() as client:
        built = image.build(
            client, tree, tag, image.BuildOptions(base_image, network, torch_flavour), "build", echo
        )
    out.print(f"Built {tag}. Its versions match the pins.")
    finish({"image": tag, "id": built})


def evaluate(
    round_name: Annotated[str, ROUND] = "smoke",
    seed: Annotated[int, typer.Option(min=0, help="Fixes the rollout's levels and actions.")] = 0,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder in outputs/.")] = None,
    as_json: Json = False,
) -> None:
    """Run a round in Docker, as the server does. Repeating the command resumes it."""
    from procgen_kit.competition.evaluate import evaluate, identity
    from procgen_kit.competition.rounds import load_round

    round_ = load_round(round_name)
    tree = Tree.of_checkout(require_root())
    output = output or project.outputs() / f"evaluation-{round_.name}-{identity(tree, round_, seed)[:8]}"
    interrupt_on_signals()
    result = evaluate(tree, round_, seed, output, echo=echo)
    print_evaluation(result)
    out.print(f"Log, runs and clips: {output}")
    finish(result, 0 if result["status"] == "scored" else 1)


def print_evaluation(result: dict[str, Any]) -> None:
    if result.get("games"):
        rows = [
            [name, interval(game), f"{game['normalized_score']:.3f}"]
            for name, game in result["games"].items()
        ]
        print_table(["game", "mean return", "normalised"], rows)
    if result["status"] == "scored":
        out.print(f"Score: {interval(result, 'score', 3)}", style="bold")
    elif result.get("phase") == "cancelled":
        out.print("The organisers cancelled it.")
    elif result["status"] == "failed":
        out.print(printable(f"Failed in {result['phase']}: {result.get('reason', '')}"), style="red")
    else:
        out.print(f"It is {result['status']}" + (f": {result['phase']}." if result.get("phase") else "."))


def follow_submission(client: "Client", submission: int, follow: bool) -> None:
    state = client.status(submission, echo, follow)
    print_evaluation(state)
    out.print(f"Page: {client.url}/submissions/{submission}")
    finish(state, int(state["status"] == "failed"))


def submit(
    name: Annotated[str, typer.Argument(help="For a remote, the tag will be submission-NAME.")],
    remote: Annotated[
        str | None, typer.Option(help="A git remote. Default: aicrowd, or else origin.")
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Upload to an evaluation server.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check everything, and send nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Validate, then push the current commit as a tag, or upload it to a server."""
    from procgen_kit.competition.client import Client
    from procgen_kit.competition.submit import submit_tag

    if server is None:
        result = submit_tag(require_root(), name, remote, dry_run)
        verb = "Would push" if dry_run else "Pushed"
        out.print(f"{verb} {result['tag']} and {result['branch']} to {result['remote']}.")
        return finish(result)
    if remote:
        raise Refused("Give --remote or --server, not both.")
    client = Client(server)
    result = client.submit(require_root(), name, dry_run)
    if dry_run:
        out.print(printable(f"Would upload {name} to {server}, for the team {result['team']}."))
        return finish(result)
    said = "Your team has sent this tree before, as" if result["duplicate"] else "Accepted as"
    err.print(f"{said} submission {result['id']}. It goes on if you press Ctrl-C; to look again, run:")
    err.print(f"./run.sh status {result['id']} --server {shlex.quote(server)} --follow")
    follow_submission(client, result["id"], follow=True)


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")], as_json: Json = False) -> None:
    """Write a new, complete submission repository."""
    from procgen_kit.competition.scaffold import write_repository

    write_repository(directory)
    err.print(
        f"Wrote {directory}, with its files staged in git. There, commit them and run: ./run.sh quickstart"
    )
    finish({"path": str(directory.resolve())})
