"""The rows that can be run, their goals, and the lines of the table that they give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

HEADER = "| row | gputile | config | peers (our figure over theirs) | goal | met |\n|---|---|---|---|---|---|"


@dataclass
class Row:
    name: str
    group: str
    measure: Callable  # takes a Contest and returns a list of Lines
    environment: dict

    def matches(self, pattern):
        return pattern == self.group or fnmatchcase(self.name, pattern) or self.name.startswith(pattern + "-")


ROWS = []


def row(name, group, *args, environment=None):
    """Declares a function as a row. `args` follow the contest in its call, so one function can serve several."""

    def declare(function):
        ROWS.append(Row(name, group, lambda contest: function(contest, *args), environment or {}))
        return function

    return declare


@dataclass
class Goal:
    """A bound on our figure over that of each of `peers`, or with no peers, on the figure itself."""

    relation: str
    bound: float
    peers: tuple


def at_least(bound, *peers):
    return Goal(">=", bound, peers)


def at_most(bound, *peers):
    return Goal("<=", bound, peers)


def figure(value):
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass
class Line:
    name: str
    value: float | None = None  # None if we have no right result
    unit: str = ""
    goal: Goal | None = None
    peers: dict = field(default_factory=dict)  # each one's figure, by name
    config: str = ""
    tried: dict = field(default_factory=dict)  # the figure of every side and config, or of every case
    failures: list = field(default_factory=list)  # ours alone

    def verdict(self):
        if self.failures:
            return "FAILED"
        if self.value is not None and not self.goal:
            return ""
        if self.value is None or not all(peer in self.peers for peer in self.goal.peers):
            return "?"
        figures = [self.value / self.peers[peer] for peer in self.goal.peers] or [self.value]
        met = min(figures) >= self.goal.bound if self.goal.relation == ">=" else max(figures) <= self.goal.bound
        return "yes" if met else "no"

    def markdown(self):
        measured = self.value is not None
        ours = f"{figure(self.value)} {self.unit}" if measured else ""
        peers = ", ".join(
            f"{name} {figure(value)}" + (f" ({self.value / value:.3f})" if measured else "")
            for name, value in self.peers.items()
        )
        goal = ""
        if self.goal:
            against = "x " + ", ".join(self.goal.peers) if self.goal.peers else self.unit
            goal = f"{self.goal.relation} {self.goal.bound:g} {against}"
        return f"| {self.name} | {ours} | {self.config} | {peers} | {goal} | {self.verdict()} |"
