"""Rows whose sizes come from a seed, so that no kernel can be fitted to them.

Each gives the geometric mean and the worst of our speed over that of the fastest peer.
"""

import math
import random
import statistics

from contest import OURS, time_interleaved
from table import Line, at_least, figure, row

SECONDS_A_CASE = 0.03


def log_uniform(rng, low, high, multiple=1):
    """A multiple of `multiple` from `low` to `high`, as likely to lie in any one octave as in another."""
    drawn = math.exp(rng.uniform(math.log(low), math.log(high)))
    return min(max(round(drawn / multiple), -(-low // multiple)), high // multiple) * multiple


def device_seconds(runs):
    return time_interleaved(runs, SECONDS_A_CASE)


def sweep(name, cases, mean, worst, group="sweep", timer=device_seconds, ceiling=math.inf):
    """Declares a row of `cases` draws, which must reach these ratios.

    The function takes a contest and a random generator. It draws one case, enters the contenders, and returns a label.
    No case counts as more than `ceiling`.
    """

    def declare(draw):
        def measure(contest):
            ratios = []
            for number in range(contest.options.cases or cases):
                contest.start_case()
                label = draw(contest, random.Random(f"{name} {contest.options.seed} {number}"))
                contest.announce(f"timing {label}")
                times = timer(contest.runs)
                ours = [seconds for (side, _), seconds in times.items() if side == OURS]
                peers = [(seconds, side) for (side, _), seconds in times.items() if side != OURS]
                if not ours or not peers:
                    contest.failures.append(f"{label}: {'no peer is' if ours else 'we are not'} right")
                    continue
                ratios.append((min(min(peers)[0] / min(ours), ceiling), label))
                if contest.options.verbose:
                    against = f"{min(peers)[1]} {figure(min(peers)[0] * 1e6)} us"
                    contest.note(f"{ratios[-1][0]:.2f} {label}: {figure(min(ours) * 1e6)} us, {against}")
            return summary(contest, name, ratios, mean, worst)

        row(name, group)(measure)
        return draw

    return declare


def summary(contest, name, ratios, mean, worst):
    if contest.failures:
        return [Line(name, failures=contest.failures)]
    average = statistics.geometric_mean(ratio for ratio, _ in ratios)
    drawn = f"{len(ratios)} cases of seed {contest.options.seed}"
    by_case = {label: ratio for ratio, label in ratios}
    return [
        Line(f"{name}, mean", average, "x the best peer", at_least(mean), config=drawn, tried=by_case),
        Line(f"{name}, worst", min(ratios)[0], "x the best peer", at_least(worst), config=min(ratios)[1]),
    ]
