"""Finding what has changed on a user's policy since the workers last heard of it."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from trajkit._live.kinds.envs import Onlooker
from trajkit.policies._assignments import claim_floats, entries_of
from trajkit.policies._caches import Caches
from trajkit.policies._changes import Changes, Edit, Path, copy_of
from trajkit.policies._difference import Difference, is_actor
from trajkit.policies._groups import copy_policy, lend
from trajkit.policies._node import Node
from trajkit.policies._parts import ABSENT, Kind, Parts, is_key
from trajkit.policies._picture import Picture, find_nodes
from trajkit.policies._resets import mark_of
from trajkit.policies._retouching import Retouch

Known = dict[str, Any]
"""What a copy of a policy does not show. It is stored.

- actors: the policies and modules that workers have copies of, each with its path in those.
- holders: the objects and dicts that show assignments, each with its path and the keys assigned.
- variables: by path, the marks of what a script's code uses, since a copy has the live code.
- caches: by name, the mark of what each was made from.
"""


class Tracker(Onlooker):
    """Each method that gives Changes takes the workers to have them from then on.

    Args:
        policy: The user's own. It is not looked at yet.
        is_here: Whether the workers are in this process.
        known: As an earlier Tracker gave it, if the policy has just been loaded.

    Attributes:
        picture: The policy as the workers have it, once that is known.
    """

    def __init__(self, policy: object, is_here: bool, known: Known | None = None) -> None:
        self._policy, self._is_here = policy, is_here
        self._loaded = [  # the claims need only live
            (
                claim_floats(holder),
                holder,
                path,
                {**entries_of(holder), **dict.fromkeys(keys, ABSENT)},
            )
            for holder, path, keys in (known["holders"] if known else ())
        ]
        self._unsent: dict[int, object] = {}  # what cannot be copied
        self._has_parameters = False  # whether the workers were sent those in the picture
        self.picture: Picture | None = None
        self._caches: Caches | None = None
        self._marks: dict[str, int] = known.get("caches", {}) if known else {}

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
        if changed is not None and not changed:
            return None
        if changed is None or is_whole or not (retouch := Retouch(picture)).run(changed):
            return self._since(picture, None, (), is_whole)
        parameters = _parameter_edits(picture.take_parameters(changed))
        if not (retouch.edits or parameters):
            return None
        if not self._is_here:
            return Changes(retouch.edits, parameters)
        parameters = [(*edit[:3], copy_of(edit[3]), None) for edit in parameters]
        return Changes(retouch.edits, parameters, originals=retouch.originals)

    def since_copy(self, copy: object, known: Known | None, is_whole: bool) -> Changes | None:
        """Those for workers whose policy was as `copy` is, before they acted."""
        self._has_parameters = False
        old = Picture(copy, self._is_here)
        for node, key, path, mark in _variables(old):
            if known and known["variables"].get(path) != mark:
                if (part := old.nodes.get(id(node.parts[key]))) is None:
                    node.parts[key] = ABSENT
                elif part.kind in (Kind.ARRAY, Kind.TABLE):
                    part.content = None
                else:
                    part.form = None
        assigned = {(path, key) for _, path, keys in self._since_loading() for key in keys}
        return self._since(old, assigned, known["actors"] if known else None, is_whole)

    def with_caches(self, changes: Changes | None) -> Changes | None:
        """Those that have just been given, and edits that drop what they leave stale."""
        assert self.picture is not None
        if self._caches is None or self._caches.picture is not self.picture:
            self._caches = Caches(self.picture)
        if not self._caches.sources:
            return changes
        old, self._marks = self._marks, self._caches.marks()
        stale = [name for name, mark in self._marks.items() if old.get(name, mark) != mark]
        if not (edits := list(self._caches.edits(stale))):
            return changes
        return (changes or Changes(())).followed_by(edits)

    def known_since(self, known: Known) -> Known:
        """The same as `known`, for a policy that was loaded with it and has not been sent since."""
        return {**known, "holders": self._since_loading()}

    def known(self) -> Known:
        """What `since_copy` needs to find the same changes as `since_last` would."""
        assert self.picture is not None
        present = find_nodes(self._policy, with_code=False)
        nodes = [node for key, node in self.picture.nodes.items() if key in present]
        return {
            "actors": [(node.value, node.path) for node in nodes if node.path and is_actor(node)],
            "holders": [
                (node.value, node.path, _assigned_keys(node.value, node.parts))
                for node in nodes
                if node.shows_assignments
            ],
            "variables": {path: mark for _, _, path, mark in _variables(self.picture)},
            "caches": self._marks,
        }

    def _since_loading(self) -> list[tuple[object, Path, list[Hashable]]]:
        return [(own, path, _assigned_keys(own, parts)) for _, own, path, parts in self._loaded]

    def _look(self) -> Picture:
        picture = Picture(self._policy, self._is_here, self._unsent)
        lend(picture.shared)
        return picture

    def _since(
        self,
        old: Picture,
        assigned: Collection[tuple[Path, Hashable]] | None,
        known: Sequence[tuple[object, Path]] | None,
        is_whole: bool,
    ) -> Changes | None:
        difference = Difference(old, new := self._look(), assigned, known)
        if new.root not in difference.pairs:
            return self._changes(new, None, is_whole=True)
        if unpicklable := [
            n for n in difference.arrivals() if n.kind is Kind.OPAQUE and not n.content
        ]:
            for node in unpicklable:
                self._leave_unsent(node, difference)
            return self._since(old, assigned, known, is_whole)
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
            if node.kind is not Kind.SAMPLER and not is_key(node.value)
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
        self.picture, self._has_parameters, self._loaded = new, True, []
        originals = difference.originals if difference and self._is_here else ()
        return Changes(edits, parameters, policy, links, new.shared, originals)


def _variables(picture: Picture) -> Iterator[tuple[Node, Hashable, Path, object]]:
    """The holder, key, path and mark of each number, array and list that code leads to."""
    for node in picture.nodes.values():
        if any(each.kind is Kind.CODE for each in (node, *node.holders())):
            for key, part in node.parts.items():
                own = picture.nodes.get(id(part))
                if own is None or own.kind in (Kind.ARRAY, Kind.LIST, Kind.TABLE):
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


def _assigned_keys(holder: object, before: Parts) -> list[Hashable]:
    return [key for key, own in entries_of(holder).items() if before.get(key, own) is not own]
