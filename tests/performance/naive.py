"""The statistics, worked out one step at a time."""

import statistics

from trajkit import StepType


def episodes(batch, discount):
    """A dict of plain numbers for each trajectory."""
    found, stop = [], 0
    for length in batch.lengths.tolist():
        start, stop = stop, stop + length
        rewards = batch.rewards[start:stop].tolist()
        found.append(
            {
                "return": sum(rewards),
                "discounted": sum(reward * discount**t for t, reward in enumerate(rewards)),
                "length": len(rewards),
                "terminated": bool(batch.step_types[stop - 1] == StepType.TERMINAL),
                "success": any(batch.env_infos.get("success", [])[start:stop]),
            }
        )
    return found


def figures(episodes):
    def mean(key):
        return statistics.fmean(episode[key] for episode in episodes)

    returns = [episode["return"] for episode in episodes]
    return {
        "NumTrajs": len(episodes),
        "AverageDiscountedReturn": mean("discounted"),
        "AverageReturn": mean("return"),
        "StdReturn": statistics.pstdev(returns),
        "MaxReturn": max(returns),
        "MinReturn": min(returns),
        "TerminationRate": mean("terminated"),
        "AverageLength": mean("length"),
        "SuccessRate": mean("success"),
    }


def under(prefix, row):
    """The part of a logged row that is under `prefix/`, less its Iteration."""
    part = {key.rpartition("/")[2]: row[key] for key in row if key.rpartition("/")[0] == prefix}
    del part["Iteration"]
    return part
