"""Evaluating a policy, or how well a meta-RL algorithm adapts."""

from trajkit._state import publish
from trajkit.evaluation._evaluate import evaluate
from trajkit.evaluation._in_place import obtain_evaluation_samples, rollout
from trajkit.evaluation._meta import MetaEvaluator

__all__ = ["MetaEvaluator", "evaluate", "obtain_evaluation_samples", "rollout"]

publish(__name__)
