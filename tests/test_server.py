import gzip
import io
import json
import re
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
import requests
from helpers import KIT, background, commit, edit, kit, run, visiting, wait_for, write_yaml

from procgen_kit.competition.containers import OWNER_LABEL
from procgen_kit.competition.evaluate import owner_of
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.tree import Tree
from procgen_kit.errors import Refused
from procgen_kit.server import archive
from procgen_kit.server.app import settle_round
from procgen_kit.server.store import Store
from procgen_kit.server.worker import MAX_STARTS, Worker

MARKUP = "<script>alert(1)</script><b>'\";--"


def packed(*extra, description="mine"):
    """A .tar.gz of a manifest, and of empty entries with the given attributes."""
    manifest, packed = json.dumps({"description": description}).encode(), io.BytesIO()
    for attributes, content in [
        ({"name": "aicrowd.json", "size": len(manifest)}, manifest),
        *((e, b"") for e in extra),
    ]:
        entry = tarfile.TarInfo()
        for key, value in attributes.items():
            setattr(entry, key, value)
        packed.write(entry.tobuf() + content + bytes(-len(content) % 512))
    return gzip.compress(packed.getvalue() + bytes(1024), mtime=0)


@pytest.mark.parametrize(
    ("upload", "said"),
    [
        (packed({"name": "/tmp/x"}), "outside"),
        (packed({"name": "a/../../x"}), "outside"),
        (packed({"name": "x", "type": tarfile.SYMTYPE, "linkname": "aicrowd.json"}), "link"),
        (packed({"name": "x", "type": tarfile.LNKTYPE, "linkname": "aicrowd.json"}), "link"),
        (packed({"name": "x", "type": tarfile.CHRTYPE}), "device"),
        (packed({"name": "x", "type": tarfile.FIFOTYPE}), "special"),
        (packed({"name": "aicrowd.json/x"}), "twice"),
        (packed({"name": "."}), "twice"),
        (packed({"name": "a/" * 20 + "x"}), "too deep"),
        (packed({"name": "x" * 100_000}), "header"),
        (packed({"name": "x", "size": 10**10}), "unpacks to more than 300 MB"),
        (packed(*({"name": f"d{n}", "type": tarfile.DIRTYPE} for n in range(5000))), "more than 5000"),
        (packed({"name": "x", "size": 10**6}), "no whole"),
        (b"PK\x03\x04", "no whole"),
    ],
    ids=range(14),
)
def test_bad_archives_are_refused(tmp_path, upload, said):
    (tmp_path / "upload").write_bytes(upload)
    with pytest.raises(Refused, match=said):
        archive.unpack(tmp_path / "upload", tmp_path / "deep/code")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"upload", "aicrowd.json", "x"}
    assert not (tmp_path / "deep/x").exists()


def test_only_a_tokens_hash_is_stored(tmp_path):
    store = Store(tmp_path)
    token = store.add_token("Ünï team")
    assert store.team_of(token) == "Ünï team"
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    with pytest.raises(Refused, match="has a token"):
        store.add_token("Ünï  TEAM ")
    store.revoke_token("Ünï team")
    assert store.team_of(token) is None
    assert store.team_of(store.add_token("Ünï team")) == "Ünï team"
    with pytest.raises(Refused, match="Ünï team"):
        store.revoke_token("Üni team")


def add(store, team, score=None, debug=False, **result):
    upload = store.root / "upload"
    upload.write_bytes(packed())
    fields = {"name": "v", "description": MARKUP, "digest": str(len(store.newest(99))), "debug": debug}
    submission, _ = store.accept(upload, 99, team=team, **fields)
    if score is not None:
        result = {"status": "scored", "score": score, "ci95": [score - 0.1, score + 0.1]}
    store.finish(submission, result)
    return submission


def test_the_leaderboard_has_each_teams_best_ranked_score(tmp_path):
    store = Store(tmp_path)
    for team in "abcd":
        store.add_token(team)
    for team, score in (("a", 0.1), ("b", 0.5), ("a", 0.5), ("a", 0.2), ("c", -0.3)):
        add(store, team, score)
    add(store, "c", 0.9, debug=True)
    add(store, "d", status="failed")
    rows = [(row["rank"], row["team"], row["id"], row["score"]) for row in store.leaderboard()]
    assert rows == [(1, "b", 2, 0.5), (2, "a", 3, 0.5), (3, "c", 5, -0.3)]


def test_a_data_folder_keeps_its_schema_seed_and_round(tmp_path):
    store = Store(tmp_path)
    assert store.seed() == Store(tmp_path).seed() != Store(tmp_path / "other").seed()
    settle_round(store, Round(games={"maze": 1}))
    store.add_token("a")
    add(store, "a", 0.1)
    assert settle_round(store, None).games == {"maze": 1}
    assert settle_round(store, Round(games={"maze": 1}, memory_gb=5)).memory_gb == 5
    with pytest.raises(Refused, match="differs in episodes"):
        settle_round(store, Round(games={"maze": 1}, episodes=5))
    with closing(sqlite3.connect(tmp_path / "server.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(Refused, match="Update procgen-kit"):
        Store(tmp_path)


@contextmanager
def serving(data, *options, port=0, env=None):
    with background(
        [*KIT, "serve", "--data", data, "--port", port, *options], data.parent / "serve.log", env=env
    ) as server:
        server.url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.log.read_text()))[0]
        yield server


def call(url, token=None, upload=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return requests.request(
        "GET" if upload is None else "POST", url, headers=headers, data=upload, timeout=60
    )


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "data")


@pytest.fixture
def no_engine(tmp_path):
    """Submissions then stay queued."""
    return {"DOCKER_HOST": f"unix://{tmp_path}/none"}


@pytest.mark.slow
def test_nothing_private_without_the_teams_own_token(store, no_engine):
    own, other = (
        run([*KIT, "token", "add", team, "--data", store.root]).stdout.strip() for team in ("own", "other")
    )
    add(store, "own", status="failed", phase="train", reason="SECRET reason")
    (store.folder(1) / "evaluation").mkdir()
    (store.folder(1) / "evaluation/log.txt").write_text("SECRET log")
    with serving(store.root, env=no_engine) as server:
        api = f"{server.url}/api/submissions/1"

        def seen(token):
            answers = [call(api + route, token) for route in ("", "/log", "/code")]
            answers.append(call(f"{server.url}/submissions/1", upload={"token": token or ""}))
            answers += [
                call(server.url + route, token) for route in ("/", "/api/leaderboard", "/submissions/1")
            ]
            return [answer.status_code for answer in answers[:4]], sum(
                b"SECRET" in a.content for a in answers
            )

        assert seen(own) == ([200] * 4, 3)
        assert seen(None) == ([200, 401, 401, 401], 0)
        assert seen("pk_wrong") == ([401] * 4, 0)
        assert seen(other) == ([200, 403, 403, 403], 0)
        assert call(f"{api}/log?offset=7", own).text == "log"
        assert call(f"{server.url}/submissions/1/maze/log.txt").status_code == 422
        run([*KIT, "token", "revoke", "own", "--data", store.root])
        assert seen(own) == ([401] * 4, 0)
        assert call(f"{server.url}/api/submissions", own, packed()).status_code == 401


@pytest.mark.slow
def test_simultaneous_uploads_survive_a_kill_and_limits_hold(store, no_engine):
    first, second = store.add_token("first"), store.add_token("second")
    with serving(store.root, env=no_engine) as server, ThreadPoolExecutor(60) as pool:
        url, uploads = f"{server.url}/api/submissions", [packed(description=str(n)) for n in range(60)]
        answers = list(pool.map(lambda upload: call(url, first, upload), uploads))
        assert sorted(answer.status_code for answer in answers) == [201] * 50 + [429] * 10
        same = list(pool.map(lambda upload: call(url, second, upload).json(), [uploads[0]] * 5))
        assert {each["id"] for each in same} == {51}
        assert sum(each["duplicate"] for each in same) == 4
        assert call(url, second, packed({"name": "../x"})).status_code == 400
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=20)) as connection:
            headers = {"Authorization": f"Bearer {second}", "Content-Length": str(10**9)}
            connection.request("POST", "/api/submissions", headers=headers)  # and no body at all
            assert connection.getresponse().status == 413
        assert call(url, second, (bytes(10**6) for _ in range(101))).status_code == 413
    with serving(store.root, env=no_engine) as server:
        for answer, upload in zip(answers, uploads, strict=True):
            if answer.ok:
                url = f"{server.url}/api/submissions/{answer.json()['id']}"
                assert call(f"{url}/code", first).content == upload
                assert call(url).json()["ahead"] == answer.json()["id"] - 1
        assert "Another process" in run([*KIT, "serve", "--data", store.root], status=2).stderr


def test_a_job_that_keeps_bringing_the_server_down_is_given_up_until_it_is_sent_again(engine, store):
    store.add_token("a")
    worker, upload = Worker(store, Round(games={"maze": 1})), store.root / "upload"

    def send():
        upload.write_bytes(packed())
        return store.accept(upload, 9, team="a", name="v", description="", digest="same", debug=False)

    assert send() == (1, False)
    store.set_status(1, "running", MAX_STARTS)
    for phase in ("server", "validate"):
        worker.work_on(store.next_job())
        assert (store.submission(1)["result"]["phase"], store.next_job()) == (phase, None)
        assert send() == (1, True)
    assert store.next_job() is None


def test_end_to_end(engine, browser, store, repository, tmp_path):
    small = {
        "games": ["starpilot"],
        "timesteps_total": 512,
        "time_total_s": 60,
        "episodes": 8,
        "memory_gb": 3,
    }
    round_file = write_yaml(tmp_path / "small.yaml", small)
    good, bad = ({"PROCGEN_KIT_TOKEN": store.add_token(team)} for team in (MARKUP, "broken"))
    edit(repository / "aicrowd.json", '"A PyTorch', json.dumps(MARKUP)[:-1])
    commit(repository)

    def containers():
        label = f"{OWNER_LABEL}={owner_of(store.folder(1) / 'evaluation')}"
        return engine.containers.list(all=True, filters={"label": label}, ignore_removed=True)

    with serving(store.root, "--round", round_file) as server:
        url, command = server.url, [*KIT, "submit", "v1", "--server", server.url, "--json"]
        with background(command, tmp_path / "client.log", cwd=repository, env=good) as client:
            wait_for(lambda: len(store.phases(1)) == 4 or client.poll() is not None, 3000)  # the rollout
            wait_for(containers)
            server.kill()
            server.wait()
            assert store.submission(1)["status"] == "running"
            with serving(store.root, port=url.rpartition(":")[2]) as restarted:
                scored = client.result()
                assert containers() == []
                assert "== train starpilot" in client.log.read_text()

                expected, _ = kit("evaluate", "--round", round_file, "--seed", store.seed(), cwd=repository)
                levels = expected["games"]["starpilot"].pop("levels")
                assert (scored["score"], scored["ci95"]) == (expected["score"], expected["ci95"])
                assert scored["games"]["starpilot"]["returns"] == expected["games"]["starpilot"]["returns"]
                told = json.dumps(scored) + client.log.read_text()
                assert not any(str(secret) in told for secret in (*levels, store.seed()))

                # It passes `validate`, and breaks only on the server.
                guard = (
                    f"import os\nassert 'AICROWD_IS_GRADING' not in os.environ, {MARKUP!r}\nimport torch\n"
                )
                edit(repository / "models/small_cnn.py", "import torch\n", guard)
                commit(repository)
                failed, log = kit("submit", "v2", "--server", url, cwd=repository, env=bad, status=1)
                assert (failed["status"], failed["phase"]) == ("failed", "train")
                assert "AssertionError" in failed["reason"]
                assert MARKUP in log
                assert "reason" not in kit("status", 2, "--server", url, env=good, status=1)[0]

                edit(repository / "run.sh", "set -euo pipefail", "exit 3")
                commit(repository)
                tree, upload = Tree.of_checkout(repository), io.BytesIO()
                tree.write_archive(tree.sent(), upload, compressed=True)
                call(f"{url}/api/submissions", bad["PROCGEN_KIT_TOKEN"], upload)
                assert (
                    "status 3"
                    in kit("status", 3, "--server", url, "--follow", env=bad, status=1)[0]["reason"]
                )
                repository_name = f"procgen-kit-server-{owner_of(store.root)}"
                wait_for(lambda: len(engine.images.list(repository_name)) == 2)

                (row,) = call(f"{url}/api/leaderboard").json()["teams"]
                assert (row["team"], row["score"]) == (MARKUP, expected["score"])
                check_pages(browser, url, expected["score"], bad["PROCGEN_KIT_TOKEN"])
                restarted.terminate()
                assert restarted.wait(30) == 0
    for each in engine.images.list(repository_name):
        engine.images.remove(each.tags[0])


def check_pages(browser, url, score, token):
    with visiting(browser, f"{url}/") as page:
        assert MARKUP in page.inner_text("#leaderboard")
        assert f"{score:.3f}" in page.inner_text("#leaderboard")
        assert "broken" not in page.inner_text("#leaderboard")
    with visiting(browser, f"{url}/submissions/1") as page:
        assert page.inner_text("#description").startswith(MARKUP)
        assert "rollout starpilot" in page.inner_text("#phases")
        assert page.locator("img").count() == 2
    with visiting(browser, f"{url}/submissions/2") as page:
        assert "Failed in train" in page.inner_text("#state")
        assert "AssertionError" not in page.content()
        page.fill("[name=token]", token)
        page.click("button")
        assert MARKUP in page.inner_text("#log")
