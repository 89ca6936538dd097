"""Builds a submission's image, and checks that it holds the pinned versions."""

import json
import os
import queue
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import docker
import requests

from procgen_kit.competition.containers import Limits, Sandbox
from procgen_kit.competition.static import buildkit_problems
from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.files import read_text
from procgen_kit.system.pins import mismatches, parse_pins

_LIST_VERSIONS = (
    "import importlib.metadata as m, json; "
    "print(json.dumps({d.name: m.version(d.name) for d in m.distributions() if d.name}))"
)


@dataclass(frozen=True)
class BuildOptions:
    """Where one is None, its environment variable applies, and then the Dockerfile's default."""

    base_image: str | None = None
    network: str | None = None
    torch_flavour: str | None = None
    seconds: float = 3600
    memory: int | None = None  # bytes, for each step
    proxy: str | None = None
    failed_tag: str | None = None  # names the layers of a build that fails, so that they can be removed


@contextmanager
def connect() -> Iterator[Any]:
    try:
        client = docker.from_env(timeout=300)
        client.ping()
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise Refused(
            f"No Docker engine answers ({error}). Install and start Docker, and join the docker "
            "group or set DOCKER_HOST."
        ) from None
    with closing(client):
        yield client


def default_tag(tree: Tree) -> str:
    return f"procgen-kit:{tree.digest()[:12]}"


def build(
    client: Any, tree: Tree, tag: str, options: BuildOptions, owner: str, log: Callable[[str], None]
) -> str:
    """The id of the image. A fault in the submission raises `Failed`."""
    arguments = {
        "BASE_IMAGE": options.base_image or os.environ.get("PROCGEN_KIT_BASE_IMAGE"),
        "TORCH_FLAVOUR": options.torch_flavour or os.environ.get("PROCGEN_KIT_TORCH_FLAVOUR"),
    }
    arguments |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), options.proxy)
    limits = {"memory": options.memory, "memswap": options.memory} if options.memory else {}
    for problem in buildkit_problems(tree):
        raise Failed(f"The image cannot be built. {problem}")
    layers: list[str] = []
    with tempfile.TemporaryFile() as context, _hanging_up(client):
        tree.write_archive(tree.in_image(), context)
        try:
            events = client.api.build(
                fileobj=context,
                custom_context=True,
                tag=tag,
                rm=True,
                forcerm=True,
                decode=True,
                buildargs={name: value for name, value in arguments.items() if value},
                network_mode=options.network or os.environ.get("PROCGEN_KIT_BUILD_NETWORK"),
                container_limits=limits,
                use_config_proxy=not options.proxy,  # the organiser's own may hold a password
                timeout=options.seconds + 60,
            )
            for event in _until(events, options.seconds):
                layers += re.findall(r"^ ---> ([0-9a-f]{12})$", event.get("stream", "").rstrip())
                if "error" in event:
                    log(event["error"] + "\n")
                    raise Failed(f"The image did not build: {event['error'].strip()}")
                log(re.sub(r"\x1b\[[0-9;]*m", "", event.get("stream", "")))
        except docker.errors.APIError as error:
            raise Failed(f"The image did not build: {error.explanation}") from None
        except BaseException:
            if options.failed_tag and layers:
                with suppress(docker.errors.APIError):
                    client.api.tag(layers[-1], *options.failed_tag.split(":"))
            raise
    image = str(client.images.get(tag).id)
    _check_versions(client, tree, image, owner)
    return image


@contextmanager
def _hanging_up(client: Any) -> Iterator[None]:
    """Ends the build's connection, even in the middle of a read. Only that stops a silent step."""
    responses: list[requests.Response] = []
    client.api.hooks["response"].append(lambda response, **_: responses.append(response))
    try:
        yield
    finally:
        client.api.hooks["response"].pop()
        for response in responses:
            with suppress(OSError, RuntimeError, ValueError):  # it has ended already
                response.raw.shutdown()


def _until(events: Iterator[dict[str, Any]], seconds: float) -> Iterator[dict[str, Any]]:
    """The events, within a time limit even if the build is silent."""
    deadline = time.monotonic() + seconds
    received: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def pump() -> None:
        try:
            for event in events:
                received.put(event)
            received.put(None)
        except Exception as error:
            received.put(error)

    threading.Thread(target=pump, daemon=True).start()
    while True:
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise queue.Empty
            event = received.get(timeout=left)
        except queue.Empty:
            raise Failed(f"The image did not build within its time limit of {seconds:g} s.") from None
        if event is None:
            return
        if isinstance(event, Exception):
            raise event
        yield event


def _check_versions(client: Any, tree: Tree, image: str, owner: str) -> None:
    output: list[str] = []
    with Sandbox(
        client, image, ["python", "-I", "-c", _LIST_VERSIONS], Limits(seconds=120), owner, output.append
    ) as box:
        box.wait()
    try:
        installed = json.loads("".join(output).splitlines()[-1])
        wrong = mismatches(parse_pins(read_text(tree.root / "requirements.txt")), installed)
    except (ValueError, IndexError, AttributeError, TypeError):
        raise Failed("The image's `python` did not list its packages.") from None
    if wrong:
        raise Failed(
            f"The image does not hold the pins: {'; '.join(wrong[:20])}. Make the Dockerfile install "
            "requirements.txt last."
        )
