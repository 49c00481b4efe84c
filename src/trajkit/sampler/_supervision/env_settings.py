"""Envs in other processes follow the script's settings, as those in this process do."""

import gymnasium

from trajkit._live.numbers import watch_variables
from trajkit._live.script import fingerprint
from trajkit._live.settings import Path, setting_at, settings_read_by
from trajkit.sampler._supervision.steering import Steering
from trajkit.sampler._supervision.supervisor import Supervisor


class EnvSettings:
    """Knows which settings the envs read, and which of those the workers have yet to get.

    Attributes:
        sent: The fingerprints of each one's first value, and of the workers'. It is stored.
    """

    def __init__(self) -> None:
        self.sent: dict[Path, tuple[str, str]] = {}

    def watch(self, envs: object) -> None:
        """These are going to the workers."""
        readers = [envs, _registered()]
        watch_variables(readers, most_values=0)  # so that a checkpoint restores its numbers
        for path in settings_read_by(readers):
            if own := fingerprint(setting_at(path)):
                self.sent.setdefault(path, (own, own))

    def due(self, has_new_envs: bool) -> dict[Path, str]:
        """The new fingerprints. New envs of a registered id come with the first values."""
        return {
            path: own
            for path, (first, latest) in self.sent.items()
            if (own := fingerprint(setting_at(path)))
            if own != latest or (has_new_envs and own != first)
        }

    def send(self, supervisor: Supervisor, due: dict[Path, str]) -> None:
        for path, own in due.items():
            name = ".".join(("__main__", *path))
            Steering(supervisor, name).adopt(path, setting_at(path), self.sent[path])
            self.sent[path] = self.sent[path][0], own


def _registered() -> list[object]:
    """The specs that go to workers with their code. A constructor may make any by its id."""
    specs = gymnasium.registry.values()
    return [each for each in specs if callable(each.entry_point or each.vector_entry_point)]
