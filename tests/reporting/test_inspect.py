"""The pages of `inspect` and `play`, in a real browser."""

import json
import re
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import requests
import toys
from helpers import KIT, LAPTOP, ROOT, background, game, kit, toy, visiting, wait_for
from torch import nn

from procgen_kit import make_envs
from procgen_kit.api.launch import train
from procgen_kit.reporting import replays
from procgen_kit.reporting.inspection import write_inspection
from procgen_kit.runs.checkpoint import find
from procgen_kit.scoring.examination import Examination
from procgen_kit.scoring.recording import Recorder
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Refused

PIXELS = "[...document.querySelectorAll('canvas')[N].getContext('2d').getImageData(0, 0, 64, 64).data]"


class Peeping(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.head = nn.Linear(8 * 8 * 3, action_space.n)

    def forward(self, obs):
        return {"logits": self.head(obs[:, 8:16, 40:48].flatten(1) / 255)}


def frame(page, index=0):
    return np.reshape(page.evaluate(PIXELS.replace("N", str(index))), (64, 64, 4))[..., :3]


def first_frame(level):
    return make_envs({"env_name": "starpilot", "num_levels": 1, "start_level": level}, 1, 0).reset()[0][0]


def test_values_stand_in_the_games_points_beside_the_return_that_followed(tmp_path):
    train(toy(steps=8192, lr=0.05, gamma=0.5, normalize_rewards=True), tmp_path, machine=LAPTOP)
    with Recorder(tmp_path, with_obs=False) as recorder:
        agent = Examination.of(find(tmp_path), 20, 0, {}, recorder)
    best = max(agent.episodes, key=lambda episode: episode.played.total)
    assert agent.returns(best).tolist() == [2 - 0.5**left for left in range(toys.EPISODE)][::-1]
    assert agent.values(best).mean() == pytest.approx(agent.returns(best).mean(), rel=0.15)
    best.table = np.array(best.table)
    best.table["values"][best.rows[3]] += 100
    assert agent.surprises(best) == [2, 3]


def test_long_episodes_lose_frames_but_not_their_end_a_reward_or_a_surprise():
    episode = MagicMock(__len__=lambda _: 1000, __getitem__=lambda *_: np.arange(1000) == 333)
    shown = replays._shown_steps(MagicMock(surprises=lambda _: [501]), episode, 100).tolist()
    assert (len(shown), shown[0], shown[-45:]) == (100, 0, list(range(955, 1000)))
    assert {333, 501} <= set(shown)


def test_the_return_that_followed_has_the_games_own_rewards(tmp_path):
    with Recorder(tmp_path, with_obs=False) as recorder:
        agent = Examination.of(find(ROOT / "zoo/miner"), 4, 0, {}, recorder)
        agent.saved.reward_scales = [0.1]  # so that training would have clipped the last reward
        won = next(episode for episode in agent.episodes if episode.played.outcome == "completed")
        assert (agent.returns(won)[-1], agent.clipping(won)) == (won["rewards"][-1], 1)
        assert won["rewards"][-1] >= 10
        # A replay shows the frames that were played, though none was kept.
        assert "obs" not in won.columns
        index = next(index for index, episode in enumerate(agent.episodes) if episode is won)
        frames = agent.pictures({index: np.arange(len(won))})[index].frames
    rollout(ROOT / "zoo/miner", 4, record=tmp_path / "steps.npz")
    steps = np.load(tmp_path / "steps.npz")
    assert np.array_equal(frames, steps["obs"][steps["levels"] == won.played.level][..., 3:])


def test_one_run(browser, tmp_path):
    run = tmp_path / "<b>run"
    train(
        game(model={"custom_model": f"{__name__}:Peeping"}, wrappers=["merge_actions"]), run, machine=LAPTOP
    )
    result, expected = write_inspection([run], None, 9, 3, {}), rollout(run, 9, 3)
    with visiting(browser, f"file://{result['output']}", scripts=2, color_scheme="dark") as page:
        assert ("100% died" in page.inner_text(".answer"), "<b>run" in page.inner_text("#summary-0")) == (
            True,
            True,
        )
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 31)"
        for order in (sorted(expected["lengths"]), sorted(expected["lengths"])[::-1]):
            page.click("#episodes >> text=Length")
            assert page.locator("#episodes td:nth-child(3)").all_inner_texts() == list(map(str, order))
        page.click("#choices >> text=Best")
        level = int(page.inner_text("[aria-pressed=true] small").split()[1])
        assert expected["returns"][expected["levels"].index(level)] == max(expected["returns"])
        wait_for(lambda: np.abs(frame(page) - first_frame(level)).mean() < 6, 5)
        assert page.locator(".chances span:first-child").all_inner_texts()[-3:] == [
            "right+up",
            "fire right",
            "fire left",
        ]
        assert page.locator("#episodes [data-replay]").count() == 9  # every failure can be opened
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Space")  # it plays, and does not press the button that was clicked
        page.wait_for_function("scrubber.value > 2")
        page.keyboard.press("Space")
        page.fill("#scrubber", "0")
        plain = frame(page)
        page.check("#overlay")
        glow = (frame(page) - plain / 2).sum(-1)
        assert (glow[9:15, 41:47].min() > 50, glow[24:].max() < 20, glow[:, :32].max() < 20) == (
            True,
            True,
            True,
        )
        for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
            page.keyboard.press(key)
        assert page.inner_text(".where").startswith("Step 2 of")
        page.click("#play")
        page.wait_for_function("scrubber.value > 4")
        page.click("text=Pause")
        page.fill("#scrubber", page.get_attribute("#scrubber", "max"))
        assert page.inner_text(".where").endswith(f"{max(expected['returns']):.1f} earned: died")


def test_a_recurrent_agent_against_dqn(browser, tmp_path):
    train(
        game(
            model={"custom_model": "small_cnn", "use_lstm": True, "lstm_cell_size": 8},
            wrappers=["frame_stack"],
        ),
        tmp_path / "a",
        machine=LAPTOP,
    )
    train(
        game(top={"run": "DQN"}, buffer_size=256, wrappers=["action_repeat"]), tmp_path / "b", machine=LAPTOP
    )
    result, _ = kit("inspect", tmp_path / "a", tmp_path / "b", "--episodes", 40)
    first, second = (rollout(tmp_path / name, 40) for name in "ab")
    differences = np.subtract(second["returns"], first["returns"])
    assert (first["levels"], result["difference"]["mean"]) == (
        second["levels"],
        pytest.approx(differences.mean()),
    )
    with visiting(browser, f"file://{result['output']}", scripts=2) as page:
        level = first["levels"][np.abs(differences).argmax()]
        assert f"{differences.mean():+.2f}" in page.inner_text("#difference")
        assert page.inner_text("[aria-pressed=true] small") == f"level {level}"
        wait_for(lambda: all(np.abs(frame(page, side) - first_frame(level)).mean() < 6 for side in (0, 1)), 5)
        assert "100%" in page.locator(".taken").last.inner_text()
        replay = next(iter(json.loads(page.text_content("#data"))["replays"].values()))
        assert all(side["heat"] for side in replay)
        assert page.evaluate("episodes.scrollWidth <= episodes.parentNode.clientWidth")
        assert all(curve.bounding_box()["width"] > 300 for curve in page.locator("polyline.value").all())
    train(game("bigfish", steps=128), tmp_path / "c", machine=LAPTOP)
    with pytest.raises(Refused, match=r"--set config\.env_config\.env_name"):
        write_inspection([tmp_path / "a", tmp_path / "c"], None, 1, 0, {})


def test_one_level_is_inspected_and_a_start_level_that_cannot_count_is_refused(tmp_path):
    page = Path(write_inspection([ROOT / "zoo/miner"], None, 2, 0, {}, level=5)["output"]).read_text()
    assert "2 episodes on level 5" in page
    with pytest.raises(Refused, match="--level 5"):
        write_inspection([ROOT / "zoo/miner"], None, 2, 0, {"config.env_config.start_level": 5})


def test_an_env_without_pictures(browser, tmp_path):
    train(toy(), tmp_path, machine=LAPTOP)
    with visiting(
        browser, f"file://{write_inspection([tmp_path], None, 1, 0, {})['output']}", scripts=2
    ) as page:
        assert (page.locator(".chances div").count(), page.is_visible("canvas")) == (3, False)


def test_a_person_plays_beside_an_agent(browser, tmp_path):
    train(game(wrappers=["action_repeat"]), tmp_path, machine=LAPTOP)
    with background(
        [*KIT, "play", "StarPilot", "--level", 7, "--against", tmp_path], tmp_path / "log"
    ) as server:
        url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        with visiting(browser, url, statuses=[400], scripts=2) as page:
            page.wait_for_selector("figcaption >> text=step 0")
            assert np.array_equal(frame(page), first_frame(7))
            assert np.array_equal(frame(page, 1), first_frame(7))
            started = time.monotonic()
            page.keyboard.down("ArrowUp")
            page.wait_for_function("/step [1-9]\\d/.test(document.querySelector('figcaption').textContent)")
            page.keyboard.press("p")
            page.wait_for_timeout(500)
            own, agents = (
                int(re.search(r"step (\d+)", text)[1])
                for text in page.locator("figcaption").all_inner_texts()
            )
            assert own == agents <= 15 * (time.monotonic() - started) + 1
            envs = make_envs({"env_name": "starpilot", "num_levels": 1, "start_level": 7}, 1, 0)
            envs.reset()
            assert np.array_equal(frame(page), [envs.step(np.array([5]))[0][0] for _ in range(own)][-1])
            page.keyboard.press("n")
            page.wait_for_function("document.getElementById('level').value != 7")
            check_keys(page)
        assert requests.get(url, headers={"Host": "rebound.invalid"}).status_code == 403
        server.terminate()
        assert server.wait(10) == 0


def check_keys(page):
    def start(typed):
        page.fill("#level", typed)
        page.keyboard.press("Enter")

    def next_action(*keys):
        with page.expect_request("**/step?*") as request:
            for key in keys:
                page.keyboard.down(key)
        for key in keys:
            page.keyboard.up(key)
        return int(request.value.url.rpartition("=")[2])

    page.keyboard.up("ArrowUp")
    start("1.5")
    page.wait_for_selector("#message:has-text('A level is a whole number')")
    page.keyboard.press("d")  # there is no game now, so this must not fire in the next one
    start("1e3")
    page.wait_for_function("document.getElementById('level').value === '1000'")
    assert next_action("q", "ArrowLeft") == 1  # starpilot has no use for Q
    page.keyboard.press("p")
    assert "Paused" in page.inner_text("#message")
    page.wait_for_timeout(200)
    next_action("p")
    page.focus("#level")
    assert next_action("ArrowUp") == 5
    assert page.input_value("#level") == "1000"
