"""Finding what has changed on a user's policy since the workers last heard of it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trajkit.policies._changes import Changes, Edit, Path
from trajkit.policies._difference import Difference, is_actor, retouch
from trajkit.policies._groups import copy_policy, lend
from trajkit.policies._parts import ABSENT, Kind
from trajkit.policies._picture import Node, Picture, find_nodes, mark_of, pickled_parameters

Known = dict[str, Any]
"""What a copy of a policy does not show. It is stored.

- actors: the policies and modules that workers have copies of, each with its path in those.
- variables: by path, the marks of what a script's code uses, since a copy has the live code.
"""


class Tracker:
    """Each method that gives Changes takes the workers to have them from then on.

    Args:
        policy: The user's own. It is not looked at yet.
        is_here: Whether the workers are in this process.

    Attributes:
        picture: The policy as the workers have it, once that is known.
    """

    def __init__(self, policy: object, is_here: bool) -> None:
        self._policy, self._is_here = policy, is_here
        self._unsent: dict[int, object] = {}  # what cannot be copied
        self._has_parameters = False  # whether the workers were sent those in the picture
        self.picture: Picture | None = None

    def everything(self) -> Changes:
        """Those that replace whatever the workers have."""
        return self._changes(self._look(), None, is_whole=True)

    def start(self) -> None:
        """The workers have been given the policy itself."""
        self.picture, self._has_parameters = self._look(), False

    def since_last(self, is_whole: bool) -> Changes | None:
        """Those since `picture`, or None. With `is_whole`, they also serve a new worker."""
        picture = self.picture
        assert picture is not None
        changed = picture.changed_nodes() if self._has_parameters else None
        if changed == []:
            return None
        if changed is None or is_whole or (retouched := retouch(picture, changed)) is None:
            return self._since(picture, False, (), is_whole)
        edits, originals = retouched
        asked = [node for node in changed if node.parameters]
        for node in asked:
            node.parameters = pickled_parameters(node.value)
        parameters = _parameter_edits(asked)
        if self._is_here:
            edits = [(*edit[:3], _snapshot(edit), edit[4]) for edit in edits]
            parameters = parameters and copy_policy(parameters)
        if not (edits or parameters):
            return None
        return Changes(edits, parameters, originals=originals if self._is_here else ())

    def since_copy(self, copy: object, known: Known | None, is_whole: bool) -> Changes | None:
        """Those for workers whose policy was as `copy` is, before they acted."""
        self._has_parameters = False
        old = Picture(copy, self._is_here)
        for node, key, path, mark in _variables(old):
            if known and known["variables"].get(path) != mark:
                if (part := old.nodes.get(id(node.parts[key]))) is None:
                    node.parts[key] = ABSENT
                elif part.kind is Kind.ARRAY:
                    part.content = None
                else:
                    part.form = None
        return self._since(old, True, known["actors"] if known else None, is_whole)

    def known(self) -> Known:
        """What `since_copy` needs to find the same changes as `since_last` would."""
        assert self.picture is not None
        present = find_nodes(self._policy, with_code=False)
        nodes = [node for key, node in self.picture.nodes.items() if key in present]
        return {
            "actors": [(node.value, node.path) for node in nodes if node.path and is_actor(node)],
            "variables": {path: mark for _, _, path, mark in _variables(self.picture)},
        }

    def _look(self) -> Picture:
        picture = Picture(self._policy, self._is_here, self._unsent)
        lend(picture.shared)
        return picture

    def _since(
        self,
        old: Picture,
        is_loaded: bool,
        known: Sequence[tuple[object, Path]] | None,
        is_whole: bool,
    ) -> Changes | None:
        difference = Difference(old, new := self._look(), is_loaded, known)
        if new.root not in difference.pairs:
            return self._changes(new, None, is_whole=True)
        if unpicklable := [
            n for n in difference.arrivals() if n.kind is Kind.OPAQUE and not n.content
        ]:
            for node in unpicklable:
                self._leave_unsent(node, difference)
            return self._since(old, is_loaded, known, is_whole)
        is_whole = bool(difference.edits) and (is_whole or difference.refers_back())
        changes = self._changes(new, difference, is_whole)
        return changes if changes.edits or changes.parameters else None

    def _leave_unsent(self, node: Node, difference: Difference) -> None:
        """In this process it is shared. Another does without a global that it never had."""
        while node.parent and node.parent not in difference.pairs and not is_actor(node.parent):
            node = node.parent
        if not self._is_here and (node.parent is None or node.parent.kind is not Kind.CODE):
            raise TypeError(
                f"Cannot pickle {node.name} ({type(node.value).__name__}) to send it to the "
                "workers. If acting does not need it, leave it out in its holder's __getstate__."
            )
        self._unsent[id(node.value)] = node.value

    def _changes(
        self,
        new: Picture,
        difference: Difference | None,
        is_whole: bool,
    ) -> Changes:
        pairs = {} if difference is None else difference.pairs
        sends_all = is_whole or not self._has_parameters
        parameters = _parameter_edits(
            node
            for node in new.nodes.values()
            if node.parameters
            and (sends_all or node not in pairs or node.parameters != pairs[node].parameters)
        )
        links = [
            (node.value, old.path)
            for node, old in (pairs.items() if is_whole else ())
            if node.kind is not Kind.SAMPLER
            if not any(outer.kind is Kind.SCRIPTED for outer in node.holders())
        ]
        edits = None if difference is None else difference.edits
        policy = self._policy if is_whole else None
        samplers = [node.value for node in new.nodes.values() if node.kind is Kind.SAMPLER]
        if (self._is_here or samplers) and (edits or parameters or is_whole):
            memo = dict.fromkeys(map(id, samplers)) | {id(each): each for each in new.shared}
            skipped = [*samplers, *new.shared]
            if is_whole:
                policy = copy_policy(policy, memo, skipped)
            edits, parameters, links = copy_policy((edits, parameters, links), memo, skipped)
        self.picture, self._has_parameters = new, True
        originals = difference.originals if difference and self._is_here else ()
        return Changes(edits, parameters, policy, links, new.shared, originals)


def _variables(picture: Picture) -> Iterator[tuple[Node, Hashable, Path, object]]:
    """The holder, key, path and mark of each number, array and list that code leads to."""
    for node in picture.nodes.values():
        if any(each.kind is Kind.CODE for each in (node, *node.holders())):
            for key, part in node.parts.items():
                own = picture.nodes.get(id(part))
                if own is None or own.kind in (Kind.ARRAY, Kind.LIST):
                    mark = (
                        own.form if own and own.kind is Kind.LIST else mark_of(part, picture.nodes)
                    )
                    if not isinstance(mark, bool):
                        yield node, key, (*node.path, key), mark


def _parameter_edits(nodes: Iterable[Node]) -> list[Edit]:
    """The user's own methods may carry what no attribute shows. The outermost speak for all."""
    return [
        (node.path, None, "parameters", node.value.get_param_values(), None)
        for node in nodes
        if not any(outer.parameters for outer in node.holders())
    ]


def _snapshot(edit: Edit) -> object:
    value: Any = edit[3]
    if edit[2] == "fill":
        return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
    return value if type(value) in (bool, int, float, str) else copy_policy(value)
