"""Language agents: multi-turn rollouts as ordinary batches, in which a turn is a step."""

from trajkit._state import publish
from trajkit.text._chat import Chat
from trajkit.text._protocols import Completion
from trajkit.text._rollouts import rollouts, rollouts_async
from trajkit.text._server_model import ServerModel
from trajkit.text._tokens import TokenRows, to_tokens
from trajkit.text._transformers_model import TransformersModel

__all__ = [
    "Chat",
    "Completion",
    "ServerModel",
    "TokenRows",
    "TransformersModel",
    "rollouts",
    "rollouts_async",
    "to_tokens",
]

publish(__name__)
