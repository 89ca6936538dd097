"""The trained agents, against their cards and the manual."""

import json
import math
import re
from statistics import fmean, stdev

import pytest
from helpers import ROOT

import procgen_kit
from procgen_kit.config.games import GAMES, normalize
from procgen_kit.reporting.published import ppo_at
from procgen_kit.runs.progress import read_rows

ZOO = ROOT / "zoo"
AGENTS = sorted(card.parent for card in ZOO.rglob("rollout.json"))
ROUND_2 = ("bigfish", "chaser", "coinrun", "miner", "plunder", "starpilot")
HELD_OUT = ("caveflyer", "climber", "dodgeball", "heist", "jumper", "ninja")
EPISODES = 32


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS, ids=lambda path: str(path.relative_to(ZOO)))
def test_an_agent_scores_as_its_card_says(agent):
    card = json.loads((agent / "rollout.json").read_text())
    deviation = stdev(card["returns"])
    lead = card["mean_return"] - GAMES[agent.name].easy[0]
    episodes = EPISODES
    if lead > 0:  # so many that an agent which passes is at least half way from a blind policy to its card
        episodes = max(episodes, math.ceil((7 * deviation / lead) ** 2))
    played = procgen_kit.rollout(agent, episodes=episodes, seed=1)
    assert played["game"] == agent.name
    assert abs(played["mean_return"] - card["mean_return"]) < 3.5 * deviation / math.sqrt(episodes)


@pytest.mark.parametrize("agent", AGENTS, ids=lambda path: str(path.relative_to(ZOO)))
def test_an_agent_is_small_and_the_manual_has_its_score(agent):
    card, summary = (json.loads((agent / name).read_text()) for name in ("rollout.json", "summary.json"))
    assert sum(path.stat().st_size for path in agent.rglob("*") if path.is_file()) <= 2_000_000
    assert (card["episodes"], summary["stop_reason"], len(summary["commit"])) == (1000, "steps", 40)
    unseen = card["mean_return"]
    row = re.escape(f"| {agent.name} | **{unseen:.1f}**")
    if agent.parent.name == "generalization":
        seen = card["on_training_levels"]["mean_return"]
        row += r"[^|]*" + re.escape(f"| {seen:.1f} | {seen - unseen:.1f} |")
    for page in ("README.md", "docs/results.md"):
        assert re.search(row, (ROOT / page).read_text())


@pytest.mark.parametrize(
    ("name", "games"), [("All 16", GAMES), ("Round 2's six", ROUND_2), ("The held-out six", HELD_OUT)]
)
def test_the_manual_has_the_mean_of_the_cards(name, games):
    cards = [json.loads((ZOO / game / "rollout.json").read_text()) for game in games]
    mean = fmean(card["normalized_score"] for card in cards)
    ppo = fmean(normalize(game, "easy", ppo_at(game, 0, 8e6)[1]) for game in games)
    assert f"| {name}, normalised | **{mean:.2f}** | {ppo:.2f} |" in (ROOT / "README.md").read_text()
    assert (
        f"| {name}, normalised | | **{mean:.3f}** | | {ppo:.3f} |" in (ROOT / "docs/results.md").read_text()
    )


def test_the_manual_has_the_means_on_200_levels():
    cards = [json.loads((ZOO / "generalization" / game / "rollout.json").read_text()) for game in ROUND_2]
    unseen = fmean(card["normalized_score"] for card in cards)
    seen = fmean(card["on_training_levels"]["normalized_score"] for card in cards)
    ppo = fmean(normalize(game, "easy", ppo_at(game, 200, 8e6)[1]) for game in ROUND_2)
    short = f"| **{unseen:.2f}** | {seen:.2f} | {seen - unseen:.2f} | {ppo:.2f} |"
    full = f"| **{unseen:.3f}** | {seen:.3f} | {seen - unseen:.3f} | | | {ppo:.3f} |"
    assert short in (ROOT / "README.md").read_text()
    assert full in (ROOT / "docs/results.md").read_text()


def lead_over_ppo(game, steps):
    """The normalised training return of the last 250,000 steps, less PPO's after 8M."""
    rows = [row for row in read_rows(ZOO / game) if steps - 250_000 < row["env_steps"] <= steps]
    recent = fmean(row["mean_return"] for row in rows if "mean_return" in row)
    blind, best = GAMES[game].easy
    return (recent - ppo_at(game, 0, 8e6)[1]) / (best - blind)


def test_the_manual_says_when_the_curves_pass_ppos_final_score():
    passed = next(
        steps
        for steps in range(300_000, 8_000_000, 100_000)
        if fmean(lead_over_ppo(game, steps) for game in ROUND_2) > 0
    )
    for page in ("README.md", "docs/results.md"):
        assert f"{passed / 1e6:.1f}M steps" in (ROOT / page).read_text()
