import csv
import gzip
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import tarfile
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import pytest
import requests
from helpers import KIT, background, commit, edit, kit, need, run, visiting, wait_for, write_yaml

from procgen_kit.competition import engine as engines
from procgen_kit.competition.containers import OWNER_LABEL
from procgen_kit.competition.evaluate import owner_of
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.tree import Tree
from procgen_kit.scoring.rollout import rollout
from procgen_kit.server import archive, tidy
from procgen_kit.server import final as finals
from procgen_kit.server.app import make_app, settle_round
from procgen_kit.server.scheduler import MAX_STARTS, Scheduler
from procgen_kit.server.store import Store
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import write_json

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
    """With no result, it stays queued."""
    (store.root / "upload").write_bytes(packed())
    fields = {"name": "v", "description": MARKUP, "digest": uuid.uuid4().hex, "debug": debug}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "team_of", lambda token: team)
        submission, _ = store.accept(store.root / "upload", 99, "", **fields)
    if score is not None:
        result = {"status": "scored", "score": score, "ci95": [score - 0.1, score + 0.1]}
    if result:
        store.finish(submission, result)
    return submission


def test_damage_anywhere_in_an_archive_is_refused(tmp_path):
    whole = packed({"name": "second"}, {"name": "third"})
    plain = gzip.decompress(whole)
    damaged = [whole[:cut] for cut in range(len(whole))]
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(10, len(whole))]
    damaged += [gzip.compress(plain[:cut]) for cut in (1024, 1100, 1536, 2048)]
    damaged.append(gzip.compress(plain[:1030] + b"!" + plain[1031:]))
    for index, upload in enumerate(damaged):
        with suppress(EOFError, gzip.BadGzipFile, zlib.error):
            if gzip.decompress(upload) == plain:  # the bit was unused
                continue
        (tmp_path / "upload").write_bytes(upload)
        with pytest.raises(Refused):
            archive.unpack(tmp_path / "upload", tmp_path / str(index))


def test_teams_take_turns(store):
    for team in "abc":
        store.add_token(team)
    for team in "aaaabb":
        add(store, team)
    assert store.queue() == [1, 5, 2, 6, 3, 4]
    for submission in (1, 5, 2):
        store.cancel(submission)
    store.begin(6)
    assert (add(store, "c"), store.retry(1), store.queue()) == (7, None, [6, 3, 7, 4, 1])
    for action, submission, said in (
        (store.retry, 3, "is queued"),
        (store.cancel, 2, "has failed"),
        (store.cancel, 9, "no submission"),
    ):
        with pytest.raises(Refused, match=said):
            action(submission)


def test_jobs_get_their_own_cores_and_gpus_or_are_refused(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(4, 12)))
    monkeypatch.setattr(engines, "host_gpus", lambda: 2)
    monkeypatch.setenv("PROCGEN_KIT_CPUS", "8")
    round_ = Round(games={"maze": 1}, cpus=2, memory_gb=0.5, gpu=True)
    assert engines.slots_for(2, round_) == [engines.Slot([4, 5], 0), engines.Slot([6, 7], 1)]
    for changes, said in (
        ({}, "2 GPU"),
        ({"cpus": 4, "gpu": False}, "8 core"),
        ({"memory_gb": 10**4}, "memory_gb"),
    ):
        with pytest.raises(Refused, match=said):
            engines.slots_for(3, replace(round_, **changes))


def test_only_the_weights_that_a_final_ranking_may_need_are_kept(store):
    store.add_token("a")
    for score in (0.2, 0.5, 0.1, None, 0.4, 0.0):
        submission = add(store, "a", score, **({} if score is not None else {"status": "failed"}))
        game = store.evaluation(submission) / "maze"
        for step in (9, 10):
            (game / f"outputs/run/checkpoints/step-{step}").mkdir(parents=True)
        for name in ("curve.png", "trained.json"):
            (game / name).touch()
        tidy.clear_checkpoints(store, submission)

    def having(pattern):
        return sorted(int(path.relative_to(store.root).parts[1]) for path in store.root.rglob(pattern))

    assert having("step-*") == having("step-10") == [1, 2, 5]
    assert (having("curve.png"), having("trained.json")) == ([1, 2, 3, 4, 5, 6], [1, 2, 3, 5, 6])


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
    settle_round(store, Round(games={"maze": 1}, memory_gb=5))
    assert (store.round().games, store.round().memory_gb) == ({"maze": 1}, 5)
    with pytest.raises(Refused, match="differs in episodes"):
        settle_round(store, Round(games={"maze": 1}, episodes=5))
    with closing(sqlite3.connect(tmp_path / "server.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(Refused, match="Update procgen-kit"):
        Store(tmp_path)


@contextmanager
def serving(data, *options, port=0, env=None, prefix=()):
    with background(
        [*prefix, *KIT, "serve", "--data", data, "--port", port, *options], data.parent / "serve.log", env=env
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
        assert call(f"{server.url}/submissions/1/maze/log.txt").status_code == 404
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
                assert call(url).json()["ahead"] == answer.json()["id"] - (answer.json()["id"] == 1)
        assert "Another process" in run([*KIT, "serve", "--data", store.root], status=2).stderr


def sending(url, token, upload, midway):
    """The answer to an upload, if `midway` is called once the server has taken its first half."""

    def halves():
        yield upload[: len(upload) // 2]
        midway()
        yield upload[len(upload) // 2 :]

    return call(f"{url}/api/submissions", token, halves())


@pytest.mark.slow
def test_a_revoked_late_or_lost_request_is_told_why(store, no_engine, tmp_path):
    def revoke():
        wait_for(lambda: any(store.root.glob("scratch/*/upload")))
        store.revoke_token("a")

    with serving(store.root, env=no_engine) as server:
        assert sending(server.url, store.add_token("a"), packed(), revoke).status_code == 401
        for route in ("/submissions/abc", "/submissions/7", "/nothing", "/?page=2", "/submissions?team=b"):
            answer = call(server.url + route)
            assert (answer.status_code, "leaderboard" in answer.text.lower()) == (404, True)
    late = write_yaml(tmp_path / "r.yaml", {"games": ["maze"], "closes": "2020-10-20 12:00 Europe/Zurich"})
    with serving(store.root, "--round", late, env=no_engine) as server:
        answer = call(f"{server.url}/api/submissions", store.add_token("a"), packed())
        time = "2020-10-20 12:00 CEST (2020-10-20 10:00 UTC)"
        assert (answer.status_code, time in answer.json()["detail"], time in call(server.url).text) == (
            403,
            True,
            True,
        )
    assert (store.submission(1), list(store.root.glob("s*/*"))) == (None, [])


@pytest.mark.slow
def test_a_full_disk_gives_507_and_stores_nothing(tmp_path, no_engine):
    data, token = tmp_path / "data", Store(tmp_path / "seed").add_token("a")
    data.mkdir()
    script = f'mount -t tmpfs -o size=1m tmpfs {data} && cp {tmp_path}/seed/* {data} && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    need(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "cannot mount")
    with serving(data, env=no_engine, prefix=prefix) as server:
        inside, url = Path(f"/proc/{server.pid}/root{data}"), f"{server.url}/api/submissions"
        answers = [call(url, token, os.urandom(5 * 10**6))]
        with suppress(OSError):
            (inside / "filler").write_bytes(bytes(2**20))
        os.truncate(
            inside / "filler", (inside / "filler").stat().st_size - 8192
        )  # for the upload, not for its row
        answers.append(call(url, token, packed()))
        assert [(answer.status_code, "disk is full" in answer.text) for answer in answers] == [
            (507, True)
        ] * 2
        assert (list(inside.glob("s*/*")), call(server.url).status_code) == ([], 200)
        (inside / "filler").unlink()
        assert call(url, token, packed()).json()["id"] == 1


@pytest.mark.slow
def test_a_data_folder_of_schema_1_opens_whole(tmp_path, no_engine):
    data = tmp_path / "data"
    (data / "submissions/1/evaluation/maze/outputs/run/checkpoints/step-1").mkdir(parents=True)
    with closing(sqlite3.connect(data / "server.db")) as db:
        db.executescript((Path(__file__).parents[1] / "stored" / "server-schema-1.sql").read_text())
    token = "pk_1wTBvT0WMEfD0wNMcuMA1GMmiTyaQJvJU58p_PluaOA"  # the first team's, made for this test
    with serving(data, env=no_engine) as server:
        board, health = (
            call(f"{server.url}/api/{route}", token).json() for route in ("leaderboard", "health")
        )
        scored, failed, queued = (call(f"{server.url}/api/submissions/{n}", token).json() for n in (1, 2, 3))
        assert all(call(f"{server.url}/submissions/{n}").ok for n in (1, 2, 3))
        assert call(f"{server.url}/api/submissions", token, packed()).json()["ahead"] == 1
    assert board["teams"] == [
        {"rank": 1, "id": 1, "team": "first", "name": "v", "score": 0.0, "ci95": [-12.7, 12.7]}
    ]
    assert (health["team"], scored["games"]["maze"]["returns"], scored["phases"][0]["phase"]) == (
        "first",
        [0, 10],
        "rollout",
    )
    assert (failed["phase"], queued["status"], Store(data).untidy()) == ("train", "queued", [])
    assert {"id", "team", "name", "description", "created", "score", "debug", "ahead", "game", "ci95"} < set(
        queued
    )


def test_the_pages_keep_up_and_keep_what_is_typed(browser, store, no_engine):
    own, other = store.add_token(MARKUP), store.add_token("other")
    for _ in range(51):
        add(store, MARKUP)
    with (
        serving(store.root, env=no_engine) as server,
        visiting(browser, f"{server.url}/", [401, 403]) as page,
    ):
        assert f"--server {server.url}" in page.inner_text("#join")
        assert "50.0%" in page.inner_text("#weights")
        page.get_by_text(MARKUP).first.click()
        assert (page.inner_text("h1"), page.locator("#submissions tr").count()) == (MARKUP, 51)
        assert "queued, 50 ahead" in page.inner_text("#submissions")
        page.get_by_text("Next").click()
        page.get_by_role("link", name="v", exact=True).click()
        page.fill("[name=token]", "half of a tok")
        store.finish(1, {"status": "failed", "phase": "train", "reason": "SECRET cause"})
        page.wait_for_selector("#state :text('Failed')")
        assert page.input_value("[name=token]") == "half of a tok"
        for token, said in (("pk_wrong", "wrong or revoked"), (other, "another team's")):
            page.fill("[name=token]", token)
            page.click("button")
            assert said in page.inner_text("#refusal")
        page.fill("[name=token]", own)
        page.click("button")
        assert page.inner_text("#reason") == "SECRET cause"
        page.go_back()
        assert page.locator("#state").count() == 1
        assert MARKUP in page.inner_text("#visitor")
        page.click("text=Sign out")
        page.goto(f"{server.url}/submissions/1")
        assert "SECRET" not in page.content()


def with_final(store, scores):
    """Publishes a final ranking in which these submissions got these scores, or failed."""
    maze = {"episodes": 8, "mean_return": 7.25, "ci95": None, "normalized_score": 0.45}
    rows = [
        {
            "id": id,
            "team": store.submission(id)["team"],
            "name": "v",
            "score": score,
            "ci95": None,
            "games": {"maze": maze},
        }
        for id, score in scores.items()
    ]
    store.set_setting("final", rows)


def closing_in(seconds):
    return Round(
        games={"maze": 1},
        cpus=3,
        memory_gb=2.5,
        closes=f"{datetime.now(UTC) + timedelta(seconds=seconds):%F %T} UTC",
    )


@pytest.mark.slow
def test_a_final_ranking_is_published_only_while_it_holds(store):
    for team, score in (("a", 0.5), ("a", 0.4), ("b", 0.3)):
        store.known_team(team) or store.add_token(team)
        add(store, team, score)
    settle_round(store, closing_in(3600))
    with pytest.raises(Refused, match="open until"):
        finals.publish(store, print)
    with_final(store, {1: 0.6, 3: 0.2})
    assert finals.ranking(store) is None
    settle_round(store, closing_in(-1))
    assert [row["id"] for row in finals.ranking(store)] == [1, 3]
    assert "Repeat `admin final`" in kit("admin", "hide", 1, "--data", store.root)[1]
    assert finals.ranking(store) is None
    store.hide(2, True)
    assert [(row["rank"], row["id"]) for row in finals.ranking(store)] == [(1, 3)]
    kit("admin", "final", "--undo", "--data", store.root)
    assert (finals.ranking(store), finals.why_withheld(store)) == (None, None)


def test_the_pages_after_an_organiser_acts(browser, store, no_engine):
    tokens = [store.add_token(team) for team in "abcd"]
    for team, score in zip("abcd", (0.5, 0.5, 0.9, None), strict=True):
        add(store, team, score)
    store.hide(3, True)
    store.cancel(4)
    (store.root / "final/2").mkdir(parents=True)
    write_json(store.root / "final/2/evaluation.json", {"phase": "rollout", "reason": "SECRET cause"})
    with_final(store, {1: 0.375, 2: None})
    store.evaluation(3).mkdir()
    (store.evaluation(3) / "log.txt").write_text("x" * 300_000)
    settle_round(store, closing_in(-1))
    with (
        serving(store.root, "--per-day", 7, env=no_engine) as server,
        visiting(browser, f"{server.url}/", [404]) as page,
    ):
        assert "cancelled" in page.inner_text("#submissions")
        assert "sent first ranks higher" in page.inner_text("#standings")
        assert all(part in page.inner_text("#limits") for part in ("3 core", "2.5 GiB", "7 submission"))
        page.click("#final small a")
        assert ("0.375" in page.inner_text("#final"), "7.25" in page.inner_text("#final-games")) == (
            True,
            True,
        )
        page.goto(f"{server.url}/submissions/2")
        assert ("failed" in page.inner_text("#final"), "SECRET" in page.content()) == (True, False)
        page.click("nav >> text=Sign in")
        page.fill("[name=token]", tokens[1])
        page.keyboard.press("Enter")
        page.click("#submissions small a")
        assert page.inner_text("#final-reason") == "In rollout: SECRET cause"
        assert "SECRET" not in call(f"{server.url}/api/leaderboard").text
        page.click("text=Sign out")
        page.goto(f"{server.url}/submissions/99")
        page.fill("[name=token]", tokens[3])
        page.keyboard.press("Enter")
        page.wait_for_selector("text=no submission 99 that your team can see")
        page.goto(f"{server.url}/submissions/4")
        assert page.get_attribute("#state", "class") == "cancelled"
        store.hide(1, True)
        page.goto(f"{server.url}/submissions/1")
        store.hide(1, False)
        page.wait_for_selector("#final")  # an open page follows the organiser
        store.hide(1, True)
        page.wait_for_selector("text=Not available")
        store.hide(1, False)
        page.click("text=Sign out")
        page.goto(f"{server.url}/submissions/3")
        page.fill("[name=token]", tokens[2])
        page.click("button")
        assert "last 200 kB" in page.inner_text("#cut")
        page.click("h1 a")
        assert "hidden" in page.inner_text("#submissions")
        store.hide(3, False)
        page.goto(server.url)
        assert (page.locator("#final").count(), page.locator("#withheld").count()) == (0, 1)


def test_an_idle_page_notices_the_deadline(browser, store):
    import uvicorn

    round_ = closing_in(3600)
    settle_round(store, round_)
    server = uvicorn.Server(
        uvicorn.Config(make_app(store, round_, 1, lambda: None), port=0, log_level="error")
    )
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        pool.submit(server.run)
        stack.callback(setattr, server, "should_exit", True)
        wait_for(lambda: server.started)
        page = browser.new_page()
        page.clock.install()
        page.goto(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/")
        assert "are open" in page.inner_text("#times")
        round_.closes = closing_in(-1).closes
        page.clock.fast_forward(61_000)
        page.wait_for_selector("#times :text('not taken now')")


def test_a_job_that_keeps_bringing_the_server_down_is_given_up_until_it_is_sent_again(engine, store):
    token, upload = store.add_token("a"), store.root / "upload"
    settle_round(store, Round(games={"maze": 1}))

    def send():
        upload.write_bytes(packed())
        return store.accept(upload, 9, token, name="v", description="", digest="same", debug=False)

    assert send() == (1, False)
    for _ in range(MAX_STARTS):
        store.begin(1)
        scheduler = Scheduler(store, [engines.Slot()])
    for phase in ("server", "validate"):
        wait_for(lambda: scheduler.tick() or not (store.queue() or scheduler.running))
        assert store.submission(1)["result"]["phase"] == phase
        assert send() == (1, True)
    assert store.queue() == []


def test_a_whole_event(engine, browser, store, repository, tmp_path):
    """Three teams, from the first token to the final ranking, with a kill in the middle of parallel jobs."""
    small = {"games": ["starpilot"], "timesteps_total": 512, "time_total_s": 60, "episodes": 8}
    round_file = write_yaml(tmp_path / "small.yaml", {**small, "memory_gb": 3, "cpus": 1})
    teams = (MARKUP, "=1+1", "broken")
    good, rival, bad = ({"PROCGEN_KIT_TOKEN": store.add_token(team)} for team in teams)
    edit(repository / "aicrowd.json", '"A PyTorch', json.dumps(MARKUP)[:-1])
    commit(repository)
    images = f"procgen-kit-server-{owner_of(store.root)}"

    def containers(*submissions):
        labels = [f"{OWNER_LABEL}={owner_of(store.evaluation(each))}" for each in submissions]
        return [engine.api.containers(all=True, filters={"label": label}) for label in labels]

    def admin(*arguments, **options):
        return kit("admin", *arguments, "--data", store.root, **options)

    def send(team, file, old, new):
        edit(repository / file, old, new)
        tree, upload = Tree.of_checkout(repository), io.BytesIO()
        tree.write_archive(tree.sent(), upload, compressed=True)
        edit(repository / file, new, old)
        return call(f"{url}/api/submissions", team["PROCGEN_KIT_TOKEN"], upload).json()["id"]

    def ended(submission):
        wait_for(lambda: submission not in store.queue())
        return store.submission(submission)["result"]

    with serving(store.root, "--round", round_file, "--jobs", 2) as server:
        url, command = server.url, [*KIT, "submit", "deuxième <i>essai", "--server", server.url, "--json"]
        with background(command, tmp_path / "client.log", cwd=repository, env=good) as client:
            wait_for(lambda: store.submission(1) or client.poll() is not None)
            send(rival, "experiments/cpu.yaml", "  config:\n", "  config:\n    seed: 5\n")
            wait_for(lambda: all(len(store.phases(each)) > 2 for each in (1, 2)), 3000)  # both are training
            running = wait_for(lambda: all(found := containers(1, 2)) and found)
            cores = {
                engine.api.inspect_container(each["Id"])["HostConfig"]["CpusetCpus"] for (each,) in running
            }
            server.kill()
            server.wait()
            assert (len(cores), store.status(1), store.status(2)) == (2, "running", "running")
            with serving(store.root, "--jobs", 2, port=url.rpartition(":")[2]) as restarted:
                scored = client.result()
                assert ended(2)["status"] == "scored"
                wait_for(lambda: containers(1, 2) == [[], []])
                assert "== train starpilot" in client.log.read_text()
                (run,) = (store.evaluation(1) / "starpilot/outputs").iterdir()
                expected = rollout(shutil.copytree(run, tmp_path / "copy"), 8, store.seed(), threads=1)
                assert scored["games"]["starpilot"]["returns"] == expected["returns"]
                assert scored["score"] == pytest.approx(expected["normalized_score"])
                assert [path.name for path in store.evaluation(1).glob("starpilot/*.gif")] == [
                    "public-clip.gif"
                ]
                told = json.dumps(scored) + client.log.read_text()
                assert not any(str(secret) in told for secret in (*expected["levels"], store.seed()))

                send(bad, "models/small_cnn.py", "import torch\n", f"assert False, {MARKUP!r}\n")
                send(bad, "Dockerfile", "USER aicrowd", "RUN touch /tmp/mine\nRUN false\nUSER aicrowd")
                send(bad, "run.sh", "set -euo pipefail", "sleep 600")
                failed, log = kit("status", 3, "--server", url, "--follow", env=bad, status=1)
                assert (failed["phase"], "AssertionError" in failed["reason"], MARKUP in log) == (
                    "train",
                    True,
                    True,
                )
                assert "reason" not in kit("status", 3, "--server", url, env=good, status=1)[0]
                assert ended(4)["phase"] == "build"
                for actions in (["cancel"], ["retry", "cancel"]):
                    for action in actions:
                        wait_for(lambda action=action: (action == "cancel") == bool(containers(5)[0]))
                        admin(action, 5)
                    assert ended(5)["phase"] == "cancelled"
                layer = re.findall(
                    r"---> (\w{12})", call(f"{url}/api/submissions/4/log", *bad.values()).text
                )[-1]
                wait_for(
                    lambda: (
                        not containers(5)[0]
                        and not any(layer in id for id in engine.api.images(all=True, quiet=True))
                    )
                )

                admin("hide", 2)
                assert [row["team"] for row in call(f"{url}/api/leaderboard").json()["teams"]] == [MARKUP]
                assert [
                    call(f"{url}/api/submissions/2", token).status_code for token in (None, *rival.values())
                ] == [404, 200]
                admin("hide", 2, "--undo")

                with background(
                    [*KIT, "admin", "final", "--data", store.root], tmp_path / "final.log"
                ) as first:
                    wait_for(
                        lambda: first.log.read_text().count("====") == 2 or first.poll() is not None, 600
                    )
                    first.send_signal(signal.SIGINT)
                    assert (first.wait(60), finals.ranking(store)) == (1, None)
                result, said = admin("final")
                assert (said.count("holds this very evaluation"), "== train" in said) == (1, False)
                final = {row["id"]: row for row in result["final"]}
                again = rollout(tmp_path / "copy", 8, store.seed("final/seed"), threads=1)
                assert final[1]["score"] == pytest.approx(again["normalized_score"])
                assert not set(again["levels"]) & set(expected["levels"])
                assert call(f"{url}/api/leaderboard").json()["final"] == result["final"]

                store.add_token("silent")
                admin("export", tmp_path / "all.csv")
                rows = list(csv.DictReader((tmp_path / "all.csv").read_text("utf-8-sig").splitlines()))
                assert [row["team"] for row in rows] == [MARKUP, "'=1+1", *["broken"] * 3, "silent"]
                assert float(rows[0]["starpilot_return"]) == expected["mean_return"]
                assert (float(rows[0]["final_score"]), int(rows[0]["final_rank"])) == (
                    final[1]["score"],
                    final[1]["rank"],
                )

                check_pages(browser, url, scored["score"], final[1]["score"], *bad.values())
                restarted.terminate()
                assert restarted.wait(30) == 0
    for tag in [tag for each in engine.images.list(images) for tag in each.tags if tag.startswith(images)]:
        engine.images.remove(tag)


def check_pages(browser, url, score, final_score, token):
    with visiting(browser, f"{url}/") as page:
        assert all(
            text in page.inner_text("#leaderboard") for text in (MARKUP, "deuxième <i>essai", f"{score:.3f}")
        )
        assert f"{final_score:.3f}" in page.inner_text("#final")
        assert "broken" not in page.inner_text("#leaderboard")
    with visiting(browser, f"{url}/submissions/1") as page:
        assert page.inner_text("#description").startswith(MARKUP)
        assert "rollout starpilot" in page.inner_text("#phases")
        assert page.locator("img").count() == 2
    with visiting(browser, f"{url}/submissions/3") as page:
        assert "Failed in train" in page.inner_text("#state")
        assert "AssertionError" not in page.content()
        page.fill("[name=token]", token)
        page.click("button")
        assert MARKUP in page.inner_text("#reason")
        assert MARKUP in page.inner_text("#log")
