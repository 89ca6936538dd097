"""A server's builds. The guard is tried only against a stand-in service, in a network of its own."""

import os
import uuid
from contextlib import contextmanager

import pytest
from helpers import ROOT

from procgen_kit.competition import image, isolation
from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Failed

BASE = os.environ.get("PROCGEN_KIT_BASE_IMAGE", "python:3.11.11-slim-bookworm")
ASK = """
import os, urllib.request as r
def ask(proxy):
    try:
        return r.build_opener(r.ProxyHandler(proxy)).open("http://localhost:8099/", timeout=5).status
    except OSError as error:
        return getattr(error, "code", "no route")
print("ANSWERS", ask({}), ask({"http": os.environ["http_proxy"]} if "http_proxy" in os.environ else {}))
"""


def tree_of(tmp_path, *steps):
    (tmp_path / "Dockerfile").write_text("\n".join(steps))
    (tmp_path / "requirements.txt").write_text("")
    (tmp_path / "ask.py").write_text(f"# {uuid.uuid4()}, so that no step is cached\n{ASK}")
    return Tree.of_folder(tmp_path)


def built(engine, tmp_path, step, options):
    log = []
    tree = tree_of(tmp_path, f"FROM {BASE}", "COPY ask.py /", step)
    engine.images.remove(image.build(engine, tree, "procgen-kit-test:isolation", options, "test", log.append))
    return "".join(log)


@contextmanager
def stand_in(engine):
    command = ["python", "-m", "http.server", "8099", "--bind", "127.0.0.1", "--directory", "/tmp"]
    service = engine.containers.run(BASE, command, network_mode="none", detach=True)
    try:
        yield f"container:{service.id}"
    finally:
        service.remove(force=True)


def test_a_build_cannot_reach_a_service_on_the_network_that_it_would_have_had(engine, tmp_path):
    with stand_in(engine) as network:
        options = image.BuildOptions(network=network)
        with isolation.isolated(engine, options, "test") as guarded:
            assert "ANSWERS no route 403" in built(engine, tmp_path, "RUN python /ask.py", guarded)
        assert "ANSWERS 200 200" in built(engine, tmp_path, "RUN python /ask.py", options)
    assert not engine.containers.list(all=True, filters={"label": "procgen-kit.owner=test"})


def test_pip_and_apt_work_in_a_build_and_its_memory_is_limited(engine, tmp_path):
    with isolation.isolated(engine, image.BuildOptions(memory=2**29), "test") as guarded:
        step = "RUN pip download --no-deps six==1.16.0"
        step += " && apt-get update --error-on=any && apt-get download hostname"
        assert "six-1.16.0" in built(engine, tmp_path, step, guarded)
        with pytest.raises(Failed, match="137"):
            built(engine, tmp_path, "RUN python -c 'b\"x\" * 2**30'", guarded)


@pytest.mark.parametrize(
    "step",
    [
        "ADD http://service.invalid/ /x",
        "onbuild a\\\ndd ht'tp'://service.invalid/ /x",
        "ADD $PLACE /x",
        "FROM service.invalid:5000/x",
        "ARG IMAGE=localhost/x\nFROM ${IMAGE}",
        "COPY --from=procgen-kit-server-1:7 /home/aicrowd /x",
        "# escape=`\nFROM python",
    ],
)
def test_the_engine_fetches_nothing_for_a_team_but_public_images(tmp_path, step):
    with pytest.raises(Failed, match="server"):
        isolation.refuse_engine_fetches(tree_of(tmp_path, step))
    isolation.refuse_engine_fetches(tree_of(tmp_path, (ROOT / "Dockerfile").read_text(), "ADD a.tar /x"))
