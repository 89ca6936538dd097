"""Builds a team's Dockerfile so that it reaches the internet, but not this machine or its networks.

The build gets a network with nothing but loopback. There, a relay passes connections through a Unix socket
to Squid, in another container, which refuses every private address.
"""

import hashlib
import io
import ipaddress
import json
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import docker
import psutil
from docker.types import Mount

from procgen_kit.competition.containers import OWNER_LABEL, remove, signals_held
from procgen_kit.competition.image import BuildOptions
from procgen_kit.competition.tree import Tree
from procgen_kit.system import project
from procgen_kit.system.errors import Failed
from procgen_kit.system.files import read_text

PROXY = "http://127.0.0.1:3128"  # as the build sees it
START_SECONDS = 60
PRIVATE = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24"),
    *("224.0.0.0/3", "168.63.129.16/32"),  # the last is Azure's own service on each of its hosts
    *("::1/128", "64:ff9b::/96", "2002::/16", "fc00::/7", "fe80::/10"),
)
_PROXY_DOCKERFILE = """FROM {base}
RUN apt-get update && apt-get install -y --no-install-recommends squid socat && rm -rf /var/lib/apt/lists/*
"""


@contextmanager
def isolated(client: Any, options: BuildOptions, owner: str) -> Iterator[BuildOptions]:
    """The options for a build behind the proxy. The network that `options` names is the proxy's own."""
    network = options.network or os.environ.get("PROCGEN_KIT_BUILD_NETWORK")
    image = _proxy_image(client, options.base_image)
    with tempfile.TemporaryDirectory(prefix="pk", dir="/tmp") as scratch, ExitStack() as stack:
        door = Path(scratch, "door")  # `scratch` itself stays closed to other users of this host
        door.mkdir()
        door.chmod(0o777)

        def start(command: list[str], network: str | None) -> Any:
            with signals_held():
                container = client.containers.create(
                    image,
                    entrypoint=command,
                    user="proxy",
                    userns_mode="host",
                    network_mode=network,
                    mounts=[Mount("/door", str(door), "bind")],
                    labels={OWNER_LABEL: owner},
                    init=True,
                    cap_drop=["ALL"],
                    mem_limit=2**30,
                    pids_limit=512,
                )
                stack.callback(remove, container)
            container.start()
            return container

        script = Path(__file__).with_name("proxy.py").read_text()
        proxy = start(["python", "-I", "-c", script, json.dumps([*PRIVATE, *_own_networks()])], network)
        relay = start(
            ["socat", "TCP-LISTEN:3128,bind=127.0.0.1,fork,reuseaddr", "UNIX-CONNECT:/door/socket"], "none"
        )
        deadline = time.monotonic() + START_SECONDS
        while not (door / "socket").exists():
            proxy.reload()
            if proxy.status == "exited" or time.monotonic() > deadline:
                raise RuntimeError(
                    f"The builds' proxy did not start: {proxy.logs().decode(errors='replace')[-2000:]}"
                )
            time.sleep(0.1)
        yield replace(options, network=f"container:{relay.id}", proxy=PROXY)


def refuse_engine_fetches(tree: Tree) -> None:
    """The engine itself fetches what ADD and FROM name, from the host's own network and its own images."""
    text = read_text(tree.root / "Dockerfile")
    if re.search(r"(?im)^\s*#\s*escape\s*=", text):
        raise Failed(
            "The Dockerfile sets its own escape character, which a server does not allow. Remove that line."
        )
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    arguments: dict[str, str] = {}
    has_stage = False
    for line in re.sub(r"\\[ \t\r]*\n", "", "\n".join(lines)).split("\n"):
        instruction, *words = re.sub(r"(?i)^\s*ONBUILD\s+", "", line).split() or [""]
        instruction = instruction.upper()
        images = [
            word.partition("=")[2] for word in words if instruction == "COPY" and "from=" in word.lower()
        ]
        if instruction == "ARG" and not has_stage:
            arguments |= {name: value for name, _, value in (word.partition("=") for word in words)}
        elif instruction == "FROM":
            has_stage = True
            name = next((word for word in words if not word.startswith("--")), "")
            images = [Template(name).safe_substitute(arguments)]
        elif instruction == "ADD" and not all(
            re.fullmatch(r"--chown=[\w:-]+|[\w./*-]+", word) for word in words
        ):
            raise Failed(
                f"A server allows ADD only for plain paths. Use COPY, or download in a RUN: {line[:200]}"
            )
        for image in images:
            is_plain = re.fullmatch(
                r"(docker\.io/)?([a-z0-9_-]+/)?[\w.-]+(:[\w.-]+)?(@sha256:[0-9a-f]+)?", image
            )
            if not is_plain or re.search(r"^localhost/|procgen-kit|^(sha256:)?[0-9a-f]{4,}$", image):
                raise Failed(
                    f"A server builds only on Docker's default registry, with plain names: {line[:200]}"
                )


def _own_networks() -> list[str]:
    """Those that this machine is on, which may have public addresses."""
    found = []
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6) and each.netmask:
                bits = int(ipaddress.ip_address(each.netmask)).bit_count()
                network = ipaddress.ip_network(f"{each.address.partition('%')[0]}/{bits}", strict=False)
                found += [str(network)] if network.is_global else []
    return found


def _proxy_image(client: Any, base: str | None) -> str:
    """It is built once, from the kit's own base image and never from a team's."""
    default = re.findall(r"(?m)^ARG BASE_IMAGE=(\S+)", (project.starter() / "Dockerfile").read_text())
    base = base or os.environ.get("PROCGEN_KIT_BASE_IMAGE") or default[0]
    dockerfile = _PROXY_DOCKERFILE.format(base=base).encode()
    tag = f"procgen-kit-proxy:{hashlib.sha256(dockerfile).hexdigest()[:12]}"
    try:
        client.images.get(tag)
    except docker.errors.ImageNotFound:
        network = os.environ.get("PROCGEN_KIT_BUILD_NETWORK")
        client.images.build(
            fileobj=io.BytesIO(dockerfile), tag=tag, network_mode=network, rm=True, forcerm=True
        )
    return tag
