"""Matches the attribute names in the code that a snapshot has reached with the objects it has.

Bytecode does not say which object `x.rate` is asked of. So each name is looked up in every
namespace, whichever of the two was found first.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from revstep.eager.python_state.bytecode import WHOLE, Path, Paths
from revstep.eager.python_state.findings import Findings
from revstep.eager.python_state.layouts import FILE_READS, is_special

# Code that names one of these can get at any attribute.
_REFLECTION = frozenset({"__dict__", "__getattribute__", "__getstate__"})

# And these lead to state that the walk does not follow.
_INTROSPECTION = frozenset({"__globals__", "__closure__", "__subclasses__", "cache_info"})


class Namespace(NamedTuple):
    """The attributes of some objects of one class, or of a class or a module.

    Attributes:
        keys: Their names.
        get: From a name to its value in each object that has it.
        reflectable: Whether a computed name is taken to reach them.
    """

    keys: Collection[str]
    get: Callable[[str], list[Any]]
    reflectable: bool = True


class Attributes:
    """Queues the value of every attribute that has been both named and found.

    Attributes:
        names: Those that have been named, each with the paths that follow it in the code.
        reflects: Whether the code can compute a name.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.names: Paths = {}
        self.reflects = False
        self._new_names: Paths = {}
        self._namespaces: list[Namespace] = []
        self._new_namespaces: list[Namespace] = []
        self._opaque_names: dict[str, str] = {}  # each with a description of what it would use

    def add_names(self, names: Iterable[str], paths: Collection[Path] = WHOLE) -> None:
        """Note that the code uses these attributes, each along `paths`."""
        for name in names:
            known = self.names.setdefault(name, set())
            if not known.issuperset(paths):
                self._new_names.setdefault(name, set()).update(paths)
                known.update(paths)

    def add_namespace(self, namespace: Namespace) -> None:
        """Note attributes that the code could name."""
        self._new_namespaces.append(namespace)

    def add_opaque_names(self, names: Iterable[str], description: str) -> None:
        """Note that code which names one of these uses the opaque thing `description`."""
        self._opaque_names.update(dict.fromkeys(names, description))

    def mark_opaque(self, description: str) -> None:
        """Note that the step uses something whose state cannot be read."""
        if self.reflects:
            description = f"a computed attribute name, which could reach {description}"
        self._findings.opaque = self._findings.opaque or description

    def follow_all(self, namespace: Namespace, names: Iterable[str]) -> None:
        """Queue these attributes whole, whether or not any code names them."""
        self._follow(namespace, dict.fromkeys(names, WHOLE))

    def has_news(self) -> bool:
        """Whether a name or a namespace has been added since the last `match`."""
        return bool(self._new_names or self._new_namespaces)

    def match(self) -> None:
        """Look up the new names in the old namespaces, and all names in the new ones."""
        new_names = self._new_names
        new_namespaces = self._new_namespaces
        self._new_names = {}
        self._new_namespaces = []
        if not self.reflects and not _REFLECTION.isdisjoint(new_names):
            self.reflects = True
            new_namespaces = self._namespaces + new_namespaces  # all need another look
            self._namespaces = []
        if new_names:
            for namespace in self._namespaces:
                self._follow(namespace, new_names)
        for namespace in new_namespaces:
            if self.reflects and namespace.reflectable:
                self.follow_all(namespace, (key for key in namespace.keys if not is_special(key)))
            self._follow(namespace, self.names)
        self._namespaces += new_namespaces
        self._check_opaque_names(new_names)

    def _check_opaque_names(self, new_names: Paths) -> None:
        for name in _INTROSPECTION.intersection(new_names):
            self.mark_opaque(f"`{name}`")
        for name, description in self._opaque_names.items():
            computed = self.reflects and name.isidentifier() and name not in FILE_READS
            if computed or name in self.names:
                self.mark_opaque(description)

    def _follow(self, namespace: Namespace, names: Mapping[str, Iterable[Path]]) -> None:
        for name in sorted(names.keys() & namespace.keys, key=str):  # guards need a fixed order
            self._findings.follow(name, namespace.get(name), names[name])
