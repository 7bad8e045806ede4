"""What importing the package costs, and what it promises."""

import enum
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import kvcanary
from kvcanary.regions._watcher import Watcher


def test_importing_the_package_needs_only_torch():
    code = "import sys, torch; known = set(sys.modules); import kvcanary; print(*set(sys.modules) - known)"
    loaded = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert loaded - set(sys.stdlib_module_names) == {"kvcanary"}


# Users get these from `connect`, `attach` and `Guard.step`.
NOT_FOR_USERS = ("Step.__init__", "Server.__init__", "EngineGuard.__init__")


def parameters(function):
    """The signature without what differs between Pythons: annotations and the spelling of defaults."""
    shown = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def described(name, value):
    if name.endswith(NOT_FOR_USERS):
        return
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield name + parameters(value)
    elif isinstance(value, enum.Enum):
        yield f"{name} = {value.value!r}"
    else:
        yield name
    if inspect.isclass(value):
        inherited = vars(Watcher) if issubclass(value, Watcher) else {}  # a private base
        members = value.__members__ if issubclass(value, enum.Enum) else {**inherited, **vars(value)}
        for member in members:
            # Python 3.10's dataclasses repeat their bases' slots.
            if any(member in getattr(base, "__slots__", ()) for base in value.__mro__[1:]):
                continue
            if not member.startswith("_") or (
                member in ("__init__", "__call__") and inspect.isfunction(members[member])
            ):
                yield from described(f"{name}.{member}", getattr(value, member))


def public_api():
    names = [module.name for module in pkgutil.walk_packages(kvcanary.__path__, "kvcanary.")]
    for name in ["kvcanary", *(name for name in names if "._" not in name)]:
        module = importlib.import_module(name)
        assert hasattr(module, "__all__") or hasattr(module, "__path__"), f"{name} should be private"
        for member in getattr(module, "__all__", ()):
            yield from described(f"{name}.{member}", getattr(module, member))


def test_the_public_api_is_the_listed_one():
    """A released line of the list may gain optional parameters. Nothing else about it changes."""
    assert sorted(public_api()) == (Path(__file__).parent / "public_api.txt").read_text().splitlines()
