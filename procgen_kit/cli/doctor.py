"""Every check of the machine, with those that only some commands need."""

from procgen_kit.competition.image import connect
from procgen_kit.system import checks, qt
from procgen_kit.system.checks import Finding
from procgen_kit.system.errors import Refused


def examine() -> list[Finding]:
    first = [checks.python(), checks.pins(), drawing(), checks.cpus(), checks.openmp()]
    return [*first, checks.shared_memory(), checks.memory(), checks.disk(), checks.gpu(), docker()]


def drawing() -> Finding:
    problem = qt.load()
    return Finding("qt", "error", *problem) if problem else Finding("qt", "ok", "Qt 5 loads.")


def docker() -> Finding:
    try:
        with connect() as client:
            return Finding("docker", "ok", f"Engine {client.version()['Version']}.")
    except Refused:
        message = "No engine answers. Only build, evaluate and serve need one."
        return Finding("docker", "warning", message, "Install and start Docker, and join the docker group.")
