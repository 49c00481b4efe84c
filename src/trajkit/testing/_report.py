"""What the conformance checks share: their report, and running a subject as a worker would."""

import random
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trajkit._util.global_generators import GlobalStreams, torch_generators


class Failure(Exception):
    """The subject breaks its contract."""


class Caution(Exception):
    """The subject does something that is allowed, but is often a mistake."""


class Result(NamedTuple):
    name: str
    status: str  # ok, warning or failed
    message: str = ""


class Report:
    """The results of named checks on one subject."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.results: list[Result] = []
        self._cause: Exception | None = None

    @property
    def passed(self) -> bool:
        return all(result.status != "failed" for result in self.results)

    def run(self, *checks: Callable[[], object]) -> bool:
        """Run each check under its function's name, and say whether none has failed so far."""
        for check in checks:
            status, message = "ok", ""
            try:
                GlobalStreams(np.random.SeedSequence(0)).run(check)
            except Caution as caution:
                status, message = "warning", str(caution)
            except Failure as failure:
                status, message = "failed", str(failure)
            except Exception as error:
                status, message = "failed", f"raised {type(error).__name__}: {error}"
                self._cause = self._cause or error
            self.results.append(Result(check.__name__.replace("_", " "), status, message))
        return self.passed

    def conclude(self) -> None:
        """Warn of each Caution, and raise one AssertionError for all the Failures."""
        __tracebackhide__ = True
        faults = ""
        for name, status, message in self.results:
            if status == "warning":
                warnings.warn(f"{self.subject}: {name}: {message}", stacklevel=3)
            elif status == "failed":
                faults += f"\n- {name}: {message}"
        if faults:
            raise AssertionError(f"{self.subject} fails these checks:{faults}") from self._cause


def seed_generators(seed: int) -> None:
    """Seed the global generators, which inside a check are not the caller's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in torch_generators():
        generator.manual_seed(seed)
