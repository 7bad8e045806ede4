"""Hooks that can tell whether they took effect. SGLang only logs one that did not."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


class Hook:
    """Runs `function` in place of `target`. Around it or after it, the first argument is it or its result."""

    def __init__(self, target: str, function: Callable[..., Any], kind: Any = HookType.REPLACE) -> None:
        self.target = target
        self.reached = False
        self._original = pkgutil.resolve_name(target)
        if kind is HookType.REPLACE:
            # A call that we cannot take must fail now, and not in the middle of a request.
            theirs, ours = (list(inspect.signature(each).parameters) for each in (self._original, function))
            if theirs != ours:
                raise TypeError(f"{target}: expected the parameters {ours}, got {theirs}")

        def hook(*args: Any, **kwargs: Any) -> Any:
            if not self.reached:
                self.reached = True
            return function(*args, **kwargs)

        HookRegistry.register(target, hook, kind)

    def expect_reached(self) -> None:
        if not self.reached:
            raise RuntimeError(
                f"a call of {self.target} did not reach kvcanary: another plugin may replace it"
            )


def expect_applied(hooks: Iterable[Hook]) -> None:
    """No module may still hold one of SGLang's own functions, under any name."""
    originals = {id(hook._original): hook.target for hook in hooks}
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if isinstance(module, ModuleType) else ():
            if id(value) in originals:
                raise RuntimeError(
                    f"the hook on {originals[id(value)]} did not take effect in {module_name}.{name}"
                )


def after_hooks_are_applied(action: Callable[[], None]) -> None:
    """SGLang applies all hooks once the last plugin has run. Doing so earlier would shut later plugins' out."""
    apply_hooks = vars(HookRegistry)["apply_hooks"]

    def apply_then_act(registry: type) -> None:
        HookRegistry.apply_hooks = apply_hooks
        HookRegistry.apply_hooks()
        action()

    HookRegistry.apply_hooks = classmethod(apply_then_act)
