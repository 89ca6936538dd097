"""Scores the settings of each track apart: those that trained on all levels, and those that did not."""

from dataclasses import replace

from procgen_kit.reporting import comparison, plots, summaries
from procgen_kit.reporting.runs import Run
from procgen_kit.reporting.tables import Table

Groups = dict[str, list[Run]]
SECOND_TRACK = "-generalization"


class Track:
    """`suffix` ends the names of its tables and its plot."""

    def __init__(self, groups: Groups, title: str = "", suffix: str = "") -> None:
        self.groups = groups
        self.title = title
        self.suffix = suffix
        self.scores = {
            label: found for label, runs in groups.items() if (found := comparison.scores_of(runs))
        }
        self.means = [row for label, runs in groups.items() if (row := comparison.aggregate(label, runs))]
        self.pairs = comparison.improvements(self.scores)

    def tables(self) -> list[Table]:
        warning = summaries.warning_about(self.groups)
        left_out = comparison.ranked(self.scores)[comparison.MAX_COMPARED :]
        tables = [
            summaries.games(self.groups),
            summaries.scores(self.means, warning),
            summaries.improvements(self.pairs, left_out, warning),
        ]
        return [replace(table, name=table.name + self.suffix) for table in tables]

    def profiles(self, all_labels: list[str]) -> dict[str, plots.Plot]:
        if not self.scores:
            return {}
        return {f"profiles{self.suffix}": plots.profiles(*comparison.profiles(self.scores), all_labels)}


def tracks_of(groups: Groups) -> list[Track]:
    limited = {label: runs for label, runs in groups.items() if runs[0].num_levels}
    unlimited = {label: runs for label, runs in groups.items() if label not in limited}
    if not limited or not unlimited:
        return [Track(groups)]
    return [
        Track(unlimited, "Sample efficiency: trained on all levels"),
        Track(limited, "Generalization: trained on a few levels, scored on unseen ones", SECOND_TRACK),
    ]
