"""Which files in a directory are a run's log."""

from pathlib import Path

LOG_NAME = "progress.csv"
RANK_LOG_NAME = "rank-{}.progress.csv"
MONITORS = "*monitor.csv"
"""Stable-Baselines3's, one for each env of a run."""

IS_EVENTS = (
    "TensorBoard events are not a table. Read the run's CSV log, or download a chart's data as "
    "CSV in TensorBoard."
)

# The first that is found counts.
_NAMES = (LOG_NAME, "metrics.jsonl", MONITORS, RANK_LOG_NAME.format("*"))


def files_of_run(directory: Path) -> list[Path]:
    """The log's file, or its monitor files. Without any, the file that is missing."""
    for name in _NAMES:
        if files := sorted(directory.glob(name)):
            return files
    if any(directory.glob("*.tfevents.*")):
        raise ValueError(f"{directory} has no {LOG_NAME}, and its {IS_EVENTS}")
    return [directory / LOG_NAME]


def logs_at(path: Path) -> list[Path]:
    """The path itself if it is a log or a run's directory, and else the runs below it."""
    if not path.is_dir():
        return [path]
    for name in _NAMES:
        if files := sorted(path.glob(name)) or sorted(path.rglob(name)):
            return list(dict.fromkeys(file.parent for file in files)) if name == MONITORS else files
    advice = IS_EVENTS if any(path.rglob("*.tfevents.*")) else "Name the log's file itself."
    raise ValueError(f"No {LOG_NAME} in or below {path}. {advice}")
