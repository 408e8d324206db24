"""One plugin's hooks: checked when it is registered, and their errors wrapped when called."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, TypeVar

import pluggy

from ortkit._util.text import describe_error, suggest
from ortkit.errors import OrtkitError, ProviderError
from ortkit.plugin import hookspecs

_Item = TypeVar("_Item")

_PREFIX = f"{hookspecs.PROJECT}_"
_HOOK_NAMES = [name for name in vars(hookspecs) if name.startswith(_PREFIX)]


class Hooks:
    """Each plugin has a PluginManager to itself, so no other can answer or break its calls."""

    def __init__(self, name: str, plugin: object, role: str = "provider") -> None:
        self.plugin = plugin
        self._owner = f"{role} {name!r}"
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        if inspect.isclass(plugin):
            raise ProviderError("It is a class. Register a module or an instance.")
        try:
            manager.register(plugin, name)
            manager.add_hookspecs(_specs_of(vars(manager.hook)))
        except pluggy.PluginValidationError as error:
            raise ProviderError(" ".join(str(error).split())) from error
        self._callers: dict[str, Callable[..., Any]] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._own: dict[str, pluggy.HookImpl] = {}
        for caller in manager.get_hookcallers(plugin) or ():
            if not caller.has_spec() and all(i.optionalhook for i in caller.get_hookimpls()):
                continue
            implementation = _only_implementation(caller)
            self._callers[caller.name] = caller
            self._functions[caller.name] = _direct(implementation)
            self._own[caller.name] = implementation
        for hook in _HOOK_NAMES:
            if hook not in self._callers and callable(getattr(plugin, hook, None)):
                raise ProviderError(f"Its {hook} is not marked. Decorate it with @hookimpl.")

    def __contains__(self, hook: str) -> bool:
        return hook in self._callers

    def __len__(self) -> int:
        return len(self._callers)

    def takes(self, hook: str, *arguments: str) -> bool:
        """Whether its hook names any of these."""
        return hook in self._own and any(name in arguments for name in self._own[hook].argnames)

    def source_files(self, hooks: Collection[str]) -> list[str]:
        """The files that define those of `hooks` that are written in Python."""
        functions = [inspect.unwrap(self._own[h].function) for h in hooks if h in self._own]
        return sorted({f.__code__.co_filename for f in functions if hasattr(f, "__code__")})

    def borrow(self, lender: Hooks, hooks: Collection[str]) -> None:
        """Take the lender's implementation of each of `hooks` that this plugin lacks."""
        for hook in hooks:
            if hook in lender and hook not in self:
                self._callers[hook] = lender._callers[hook]
                self._functions[hook] = lender._functions[hook]

    def prebound(self) -> Hooks:
        """The same hooks, called without pluggy, whose dispatch is too slow for every run."""
        twin = copy.copy(self)
        twin._callers = self._functions  # noqa: SLF001
        return twin

    def call(self, hook: str, **arguments: object) -> Any:
        """The hook's result, or None if the plugin does not implement it."""
        caller = self._callers.get(hook)
        if caller is None:
            return None
        try:
            return caller(**arguments)
        except OrtkitError:
            raise
        except (Exception, SystemExit) as error:
            raise self.fault(hook, f"raised {describe_error(error)}") from error

    def listed(self, hook: str, record: type[_Item], /, **arguments: object) -> list[_Item]:
        """The result of a hook that returns a list of `record`s."""
        items = self.call(hook, **arguments)
        if items is None:
            return []
        if not (isinstance(items, Collection) and all(isinstance(i, record) for i in items)):
            raise self.fault(hook, f"must return a list of {record.__name__}s")
        return list(items)

    def fault(self, hook: str, what: str) -> ProviderError:
        return ProviderError(f"The hook {hook} of {self._owner} {what}.")


def _specs_of(implemented: Collection[str]) -> ModuleType:
    """Only the specs that one plugin needs, since pluggy is slow to examine each name."""
    wanted = {"ortkit_provider_info", *implemented}  # pluggy refuses a module with none
    specs = ModuleType(hookspecs.__name__)
    vars(specs).update({name: vars(hookspecs)[name] for name in _HOOK_NAMES if name in wanted})
    return specs


def _only_implementation(caller: pluggy.HookCaller) -> pluggy.HookImpl:
    hook = caller.name
    if not caller.has_spec():
        raise ProviderError(f"There is no hook {hook!r}. {suggest(hook, _HOOK_NAMES)}")
    implementation, *others = caller.get_hookimpls()
    if others or implementation.wrapper or implementation.hookwrapper:
        raise ProviderError(f"Its {hook} must be one plain function, not a wrapper or several.")
    for argument in inspect.signature(implementation.function).parameters.values():
        # pluggy passes only plain positional arguments, and silently leaves out the rest.
        plain = argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
        if not plain or argument.default is not argument.empty:
            raise ProviderError(
                f"The argument {argument.name!r} of its {hook} would never be passed. "
                "Make it a plain argument: no default, and not keyword-only."
            )
    return implementation


def _direct(implementation: pluggy.HookImpl) -> Callable[..., Any]:
    function, names = implementation.function, implementation.argnames
    return lambda **arguments: function(*[arguments[name] for name in names])
