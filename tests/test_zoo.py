"""The trained agents, against their cards and the manual."""

import json
import math
from statistics import fmean, stdev

import pytest
from helpers import ROOT

import procgen_kit
from procgen_kit.config.games import GAMES

AGENTS = sorted(card.parent for card in ROOT.glob("zoo/*/rollout.json"))
EPISODES = 32


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS, ids=lambda path: path.name)
def test_an_agent_scores_as_its_card_says(agent):
    card = json.loads((agent / "rollout.json").read_text())
    # So many episodes that an agent which passes is at least half way from a blind policy to its card.
    blind, deviation = GAMES[agent.name].easy[0], stdev(card["returns"])
    episodes = max(EPISODES, math.ceil((7 * deviation / (card["mean_return"] - blind)) ** 2))
    played = procgen_kit.rollout(agent, episodes=episodes, seed=1)
    assert played["game"] == agent.name
    assert abs(played["mean_return"] - card["mean_return"]) < 3.5 * deviation / math.sqrt(episodes)


@pytest.mark.parametrize("agent", AGENTS, ids=lambda path: path.name)
def test_an_agent_is_small_and_the_manual_has_its_score(agent):
    card, summary = (json.loads((agent / name).read_text()) for name in ("rollout.json", "summary.json"))
    assert sum(path.stat().st_size for path in agent.rglob("*") if path.is_file()) <= 2_000_000
    assert (card["episodes"], summary["stop_reason"], len(summary["commit"])) == (1000, "steps", 40)
    for page in ("README.md", "docs/results.md"):
        assert f"| {agent.name} | **{card['mean_return']:.1f}**" in (ROOT / page).read_text()


def test_the_manual_has_the_mean_of_the_cards():
    mean = fmean(json.loads((agent / "rollout.json").read_text())["normalized_score"] for agent in AGENTS)
    assert f"| Normalised mean | **{mean:.2f}**" in (ROOT / "README.md").read_text()
    assert f"| Normalised mean | | **{mean:.3f}**" in (ROOT / "docs/results.md").read_text()
