"""Checks aicrowd.json."""

import json
import re
from typing import Any

from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Problem, Refused, suggest
from procgen_kit.system.files import read_text

NAME = "aicrowd.json"
CHALLENGE = "evaluations-api-neurips-2020-procgen"
_KINDS = {
    "challenge_id": (str, f'"{CHALLENGE}"'),
    "grader_id": (str, f'"{CHALLENGE}"'),
    "authors": (list, '["your-username"]'),
    "description": (str, '"some text"'),
    "debug": (bool, "false"),
    "gpu": (bool, "true"),
    "license": (str, '"MIT"'),
}
_REQUIRED = ("challenge_id", "grader_id", "authors")


def read_manifest(tree: Tree) -> tuple[dict[str, Any], list[Problem]]:
    try:
        text = read_text(tree.root / NAME).replace("\u00a0", " ")
        manifest = json.loads(text)
    except Refused as refusal:
        return {}, [Problem("manifest-invalid", NAME, p.message, p.fix) for p in refusal.problems]
    except (ValueError, RecursionError) as error:
        fix = "Use straight double quotes, no comments, and no comma after the last item."
        message = f"is not JSON: {getattr(error, 'msg', 'it nests too deeply')}"
        return {}, [Problem("manifest-invalid", NAME, message, fix, getattr(error, "lineno", None))]
    if not isinstance(manifest, dict):
        return {}, [
            Problem("manifest-invalid", NAME, "is not a JSON object", "Put its keys between { and }.")
        ]

    problems = []

    def report(code: str, key: str, message: str, fix: str, severity: Any = "error") -> None:
        found = re.search(re.escape(json.dumps(key)) + r"\s*:", text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        problems.append(Problem(code, NAME, f"{key} {message}", fix, line, severity))

    def shown(key: str) -> str:
        return json.dumps(manifest[key])[:80] if key in manifest else "missing"

    for key, (kind, example) in _KINDS.items():
        value = manifest.get(key)
        is_wrong = not isinstance(value, kind) or (key in _REQUIRED and not value)
        is_wrong |= isinstance(value, list) and not all(isinstance(item, str) for item in value)
        if is_wrong and (key in manifest or key in _REQUIRED):
            report("manifest-invalid", key, f"is {shown(key)}", f'Write "{key}": {example}.')
        elif key.endswith("_id") and value != CHALLENGE:
            report("manifest-challenge", key, "names another challenge", f"Use {example}.", "warning")
    for key in sorted(manifest.keys() - {*_KINDS, "docker_build"}):
        report(
            "manifest-unknown-key", key, "is no known key", suggest(key, [*_KINDS, "docker_build"]), "warning"
        )
    has_image_files = any((tree.root / name).exists() for name in ("Dockerfile", "requirements.txt"))
    if manifest.get("docker_build") is not True and has_image_files:
        message = (
            f"is {shown('docker_build')}, so an evaluator would ignore the Dockerfile and requirements.txt"
        )
        report("docker-build-off", "docker_build", message, 'Write "docker_build": true, without quotes.')
    return manifest, problems
