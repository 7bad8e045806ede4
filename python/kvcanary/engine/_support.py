"""Refusing an engine at start-up, by name."""

import contextlib
import importlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

Methods = Mapping[str, Mapping[str, tuple[str, ...]]]
"""By class, the methods that are wrapped or called, each with the parameters that we pass by name or read."""


@dataclass(frozen=True)
class Support:
    engine: str
    version: str
    known_version: str

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"kvcanary cannot guard this engine of {self.engine} {self.version}: {reason}. "
            f"It knows {self.engine} {self.known_version}. Unset KVCANARY to serve unguarded."
        )

    def refuse_features(self, features: Iterable[str]) -> None:
        if named := " or ".join(features):
            raise self.refusal(f"it cannot follow {named}")

    def check_methods(self, classes: Methods) -> None:
        for path, methods in classes.items():
            module, _, name = path.rpartition(".")
            try:
                owner = getattr(importlib.import_module(module), name)
            except (ImportError, AttributeError) as error:
                raise self.refusal(f"it has no {path} ({error})") from error
            for method, parameters in methods.items():
                if not hasattr(owner, method):
                    raise self.refusal(f"it has no {name}.{method}")
                for parameter in parameters:
                    if parameter not in inspect.signature(getattr(owner, method)).parameters:
                        raise self.refusal(f"its {name}.{method} has no parameter {parameter}")

    @contextlib.contextmanager
    def refusing_moved_names(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise self.refusal(f"something that it reads has moved ({error})") from error
