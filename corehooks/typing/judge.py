"""Judges a callback's type by the rules of core/_contract.py, and by its annotations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from inspect import Parameter

from mypy import nodes, types
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.messages import format_type, pretty_callable
from mypy.nodes import Expression, TypeInfo
from mypy.subtypes import find_member, is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from corehooks.core import _checks
from corehooks.core._contract import (
    HOOKS,
    STATE_METHODS,
    SignatureMismatch,
    match_signature,
    misspelling,
)
from corehooks.typing import syntax

ANY = types.AnyType(types.TypeOfAny.special_form)
CALLBACK = "corehooks.run.hooks.Callback"
_MODULE = "torch.nn.modules.module.Module"
_KINDS = {
    nodes.ARG_POS: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_OPT: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_STAR: Parameter.VAR_POSITIONAL,
    nodes.ARG_NAMED: Parameter.KEYWORD_ONLY,
    nodes.ARG_NAMED_OPT: Parameter.KEYWORD_ONLY,
    nodes.ARG_STAR2: Parameter.VAR_KEYWORD,
}


class Judge:
    """Judges the callbacks of one group.

    Args:
        model: The group's model type. If it is Any, the callbacks narrow it.
        more_hooks: The group may have hooks of its own that cannot be seen from here.
        protocols: Further Protocols that declare hooks.
    """

    def __init__(
        self,
        checker: TypeChecker,
        model: Type,
        hooks: Expression | None = None,
        require: Expression | None = None,
        *,
        more_hooks: bool = False,
        protocols: Sequence[TypeInfo] = (),
    ) -> None:
        self._options = checker.options
        self.model = model
        self._inferring = isinstance(get_proper_type(model), types.AnyType)
        self._required = _declared(syntax.class_named(require))
        unreadable = any(each and not syntax.class_named(each) for each in (hooks, require))
        self._more_hooks = more_hooks or unreadable
        standard = checker.modules[CALLBACK.rpartition(".")[0]].names["Callback"].node
        assert isinstance(standard, TypeInfo)
        self._hooks = dict(self._required)
        for protocol in (*protocols, syntax.class_named(hooks), standard):
            self._hooks |= _declared(protocol)

    def show(self, shown: Type) -> str:
        return format_type(shown, self._options)

    def problems(self, callback: Type) -> list[str]:
        proper = get_proper_type(callback)
        if isinstance(proper, types.UnionType):
            return [problem for item in proper.items for problem in self.problems(item)]
        if isinstance(proper, types.TypeType) or (
            isinstance(proper, types.FunctionLike) and proper.is_type_obj()
        ):
            return [f"{self.show(proper)} is a class. Pass an instance of it"]
        if isinstance(proper, types.FunctionLike):
            return [f"{self.show(proper)} has no hook at all"]
        if isinstance(proper, Instance) and proper.type.fullname != "builtins.object":
            return [problem for _, problem in self.problems_by_member(proper)]
        return []

    def problems_by_member(self, callback: Instance) -> Iterator[tuple[str, str]]:
        """Each problem with the name of its member, or "" for one of the class as a whole."""
        info, present = callback.type, False
        for name in dict.fromkeys(name for base in info.mro for name in base.names):
            if name in self._hooks:
                problem = self._hook_problem(callback, name)
            elif complaint := misspelling(name, self._hooks):
                if not _is_method(callback, name):
                    continue
                close = _checks.nearest(name, self._hooks, cutoff=0.85)
                problem = complaint if close or not self._more_hooks else None
            else:
                continue
            present = True
            if problem:
                yield name, f"{info.name}.{problem}"
        if info.fallback_to_any or info.get("__getattr__"):
            return
        if not (present or self._more_hooks or info.get("build")):
            yield "", f"{info.name} has no hook at all"
        # A base class may leave one of these to its subclasses, and a Protocol may name just one.
        if sum(info.get(name) is not None for name in STATE_METHODS) == 1 and not info.is_abstract:
            yield "", f"{info.name} needs both state_dict and load_state_dict, or neither"
        for name in self._required:
            if not info.get(name):
                yield "", f"{info.name}.{name} is required but missing"

    def _hook_problem(self, callback: Instance, name: str) -> str | None:
        symbol = callback.type.get(name)
        node = symbol.node if symbol else None
        function = node.func if isinstance(node, nodes.Decorator) else node
        if isinstance(function, nodes.FuncDef) and not function.is_property:
            if function.is_coroutine:
                return f"{name} is async, so its body would never run"
            if function.is_generator:
                return f"{name} is a generator, so its body would never run"
        member = get_proper_type(find_member(name, callback, callback) or ANY)
        for option in member.items if isinstance(member, types.UnionType) else [member]:
            signatures = _signatures(option)
            if signatures is None:
                return f"{name} is {self.show(option)}, which cannot be called"
            misfits = [self._misfit(name, signature) for signature in signatures]
            if misfits and all(misfits):
                expected = self._written(name, self._hooks[name])
                found = self._written(name, signatures[0])
                return f"{name} {misfits[0]}. Expected: {expected}. Found: {found}"
        return None

    def _misfit(self, name: str, found: CallableType) -> str | None:
        expected = self._hooks[name]
        names = [each or f"_{index}" for index, each in enumerate(expected.arg_names)]
        parameters = [
            Parameter(
                each or f"_{index}",
                _KINDS[kind],
                default=None if kind.is_optional() else Parameter.empty,
            )
            for index, (each, kind) in enumerate(zip(found.arg_names, found.arg_kinds, strict=True))
        ]
        try:
            by_position = match_signature(name, names, parameters)
        except SignatureMismatch as mismatch:
            return str(mismatch)
        for index, (parameter, passed) in enumerate(zip(names, expected.arg_types, strict=True)):
            if index < by_position:
                formal = found.argument_by_position(index)
            else:
                formal = found.argument_by_name(parameter)
            taken = erase_typevars(formal.typ) if formal else ANY
            if parameter == "model" and name in HOOKS:
                if not self._takes_model(taken):
                    model = "a torch.nn.Module" if self.model is ANY else self.show(self.model)
                    return f"is for the model {self.show(taken)}, but the model here is {model}"
            elif not is_subtype(passed, taken):
                return f"takes {parameter!r} as {self.show(taken)}, but gets {self.show(passed)}"
        return None

    def _takes_model(self, taken: Type) -> bool:
        proper = get_proper_type(taken)
        if isinstance(get_proper_type(self.model), types.AnyType):
            if not isinstance(proper, Instance) or proper.type.fullname in (
                _MODULE,
                "builtins.object",
            ):
                return True
            if proper.type.has_base(_MODULE):
                self.model = taken
            return not proper.type.fullname.startswith("builtins.")
        if self._inferring and not is_subtype(self.model, taken):
            if is_subtype(taken, self.model):
                self.model = taken
            # The real model may well fit a Protocol or a mixin that its known class does not.
            return (
                not (isinstance(proper, Instance) and proper.type.has_base(_MODULE))
                or self.model is taken
            )
        return is_subtype(self.model, taken)

    def _written(self, name: str, signature: CallableType) -> str:
        bare = signature.copy_modified(name=name, definition=None)
        return pretty_callable(bare, self._options, skip_self=True)


def _declared(protocol: TypeInfo | None) -> dict[str, CallableType]:
    if protocol is None:
        return {}
    instance = syntax.instance_of(protocol)
    members = {
        name: get_proper_type(find_member(name, instance, instance))
        for base in protocol.mro
        for name, symbol in base.names.items()
        if isinstance(symbol.node, nodes.FuncDef | nodes.Decorator)
        and not name.startswith("_")
        and name not in STATE_METHODS
    }
    return {name: member for name, member in members.items() if isinstance(member, CallableType)}


def _signatures(member: Type) -> list[CallableType] | None:
    """None if it cannot be called; empty if nothing is known, or the hook is switched off."""
    proper = get_proper_type(member)
    if isinstance(proper, Instance):
        call = find_member("__call__", proper, proper)
        return None if call is None else _signatures(call)
    return proper.items if isinstance(proper, types.FunctionLike) else []


def _is_method(callback: Instance, name: str) -> bool:
    symbol = callback.type.get(name)
    if symbol and isinstance(symbol.node, nodes.Decorator):
        return not symbol.node.func.is_property
    return bool(_signatures(find_member(name, callback, callback) or ANY))
