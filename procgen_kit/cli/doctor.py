"""doctor: every check of the machine, with those that only some commands need."""

from dataclasses import asdict

from procgen_kit.cli.output import Json, finish, print_table
from procgen_kit.system import checks, machine, qt
from procgen_kit.system.checks import Finding
from procgen_kit.system.errors import Refused


def doctor(as_json: Json = False) -> None:
    """Check this machine, and say how to fix what is wrong."""
    findings = examine()
    rows = [[f.check, f.status, f.message + (f"\nFix: {f.fix}" if f.fix else "")] for f in findings]
    print_table(["check", "status", "finding"], rows)
    ok = all(finding.status != "error" for finding in findings)
    finish({"ok": ok, "findings": [asdict(finding) for finding in findings]}, 0 if ok else 2)


def examine() -> list[Finding]:
    findings = [checks.python(), checks.pins(), qt_finding := drawing(), checks.cpus(), checks.openmp()]
    findings += [checks.shared_memory(), checks.memory(), checks.disk(), checks.gpu()]
    if machine.usable_gpus() and qt_finding.status == "ok":
        from procgen_kit.training.self_test import compare_graphs

        findings.append(compare_graphs(machine.this_machine()))
    return [*findings, docker()]


def drawing() -> Finding:
    problem = qt.load()
    return Finding("qt", "error", *problem) if problem else Finding("qt", "ok", "Qt 5 loads.")


def docker() -> Finding:
    from procgen_kit.competition.image import connect

    try:
        with connect() as client:
            return Finding("docker", "ok", f"Engine {client.version()['Version']}.")
    except Refused:
        message = "No engine answers. Only build, evaluate and serve need one."
        return Finding("docker", "warning", message, "Install and start Docker, and join the docker group.")
