"""Judges a callback's type by the rules of core/_contract.py, and by its annotations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from mypy import nodes, types
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.maptype import map_instance_to_supertype
from mypy.meet import meet_types
from mypy.messages import format_type, pretty_callable
from mypy.nodes import Expression, TypeInfo
from mypy.subtypes import find_member, is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from corehooks.core import _names
from corehooks.core._contract import (
    HOOKS,
    RETURNS_A_VALUE,
    STATE_METHODS,
    SignatureMismatch,
    match_signature,
    match_state_method,
)
from corehooks.typing import environment, members, syntax
from corehooks.typing.classes import CALLBACK
from corehooks.typing.members import ANY

_MODULE = "torch.nn.modules.module.Module"
_DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
_OPTIMIZER = "torch.optim.optimizer.Optimizer"
_MAY_BE_NARROWED = ("optimizer", "scheduler", "grad_scaler")
_BATCH_PARAMETERS = ("data", "data_batch")


class Judge:
    """Judges the callbacks of one group.

    Args:
        arguments: The group's model, batch and optimizer. The callbacks narrow one that is Any.
        more_hooks: The group may have hooks of its own that cannot be seen from here.
        protocols: Further Protocols that declare hooks.
    """

    def __init__(
        self,
        checker: TypeChecker,
        arguments: Sequence[Type] = (ANY, ANY, ANY),
        hooks: Expression | None = None,
        require: Expression | None = None,
        *,
        more_hooks: bool = False,
        protocols: Sequence[TypeInfo] = (),
    ) -> None:
        self._checker = checker
        self.types = dict(zip(("model", "batch", "optimizer"), arguments, strict=True))
        self._inferred = {role for role, each in self.types.items() if members.is_any(each)}
        self._required = members.declared(syntax.class_named(require))
        unreadable = any(each and not syntax.class_named(each) for each in (hooks, require))
        self._more_hooks = more_hooks or unreadable
        standard = syntax.class_called(checker, CALLBACK)
        self._hooks = dict(self._required)
        for protocol in (*protocols, syntax.class_named(hooks), standard):
            self._hooks |= members.declared(protocol)

    def show(self, shown: Type) -> str:
        return format_type(shown, self._checker.options)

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
            info = proper.type
            problems = [f"{info.name}.{each}" for _, each in self.problems_by_member(proper)]
            if not problems and self._has_no_hook(info):
                problems.append(f"{info.name} has no hook at all")
            return problems + self.problems_of_whole(info)
        return []

    def problems_by_member(self, callback: Instance) -> Iterator[tuple[str, str]]:
        """Each problem with the name of its member, or "" for one of the class as a whole."""
        info = callback.type
        environment.recheck_on_change(self._checker, info)
        for name in dict.fromkeys(name for base in info.mro for name in base.names):
            if name in self._hooks or name in STATE_METHODS:
                if problem := self._method_problem(callback, name):
                    yield name, problem
            elif self._was_meant_for_a_hook(callback, name):
                yield name, _names.complaint(name, self._hooks)
        for key in syntax.priority_keys(self._checker, info):
            if key not in self._hooks and not self._may_be_its_own(key):
                yield "priority", _names.priority_complaint(key, self._hooks)

    def problems_of_whole(self, info: TypeInfo) -> list[str]:
        """The hooks that a callback lacks, which a base class may leave to its subclasses."""
        if info.fallback_to_any or info.get("__getattr__"):
            return []
        problems = [
            f"{info.name}.{name} is required but missing"
            for name in self._required
            if not info.get(name)
        ]
        if sum(info.get(name) is not None for name in STATE_METHODS) == 1 and not info.is_abstract:
            problems.append(f"{info.name} needs both state_dict and load_state_dict, or neither")
        return problems

    def _has_no_hook(self, info: TypeInfo) -> bool:
        is_open = self._more_hooks or info.fallback_to_any
        return not (is_open or any(map(info.get, (*self._hooks, "build", "__getattr__"))))

    def _may_be_its_own(self, name: str) -> bool:
        """Whether a method may be a custom hook of the group's, which the plugin cannot see."""
        if not self._more_hooks:
            return False
        return not _names.meant_hook(name, self._hooks) or syntax.is_declared(self._checker, name)

    def _was_meant_for_a_hook(self, callback: Instance, name: str) -> bool:
        is_reserved = _names.is_reserved(name)
        meant = None if is_reserved else _names.meant_hook(name, self._hooks)
        if not (is_reserved or meant) or self._may_be_its_own(name):
            return False
        info = callback.type
        node = symbol.node if (symbol := info.get(name)) else None
        if isinstance(node, nodes.Var):
            is_meant = _names.meant_by_stored(name, self._hooks, partial(members.owner_of, info))
            return is_meant and bool(members.signatures_of(node.type or ANY))
        if not isinstance(node, nodes.FuncBase | nodes.Decorator) or syntax.is_property(node):
            return False
        if meant is None:
            return True
        if members.owner_of(info, meant) or syntax.may_be_used(self._checker, info, name):
            return False
        return not _names.may_be_a_helper(name, syntax.parameter_names(node))

    def _method_problem(self, callback: Instance, name: str) -> str | None:
        owner = members.owner_of(callback.type, name) or callback.type
        symbol = owner.get(name)
        node = symbol.node if symbol else None
        function = node.func if isinstance(node, nodes.Decorator) else node
        is_method = isinstance(function, nodes.FuncDef) and not function.is_property
        if isinstance(function, nodes.FuncDef) and is_method:
            if function.is_coroutine and members.returns_to_the_caller(node):
                return f"{name} is async, so its body would never run"
            if function.is_generator and members.returns_to_the_caller(node):
                return f"{name} is a generator, so its body would never run"
            if isinstance(node, nodes.Decorator) and not members.is_function(node.var.type):
                return None  # What its decorator does with the arguments cannot be known.
        as_owner = map_instance_to_supertype(callback, owner)
        member = get_proper_type(find_member(name, as_owner, callback) or ANY)
        for option in member.items if isinstance(member, types.UnionType) else [member]:
            signatures = members.signatures_of(option)
            if signatures is None:
                is_hook = name in self._hooks
                return f"{name} is {self.show(option)}, which cannot be called" if is_hook else None
            misfits = [self._misfit(name, each, is_method=is_method) for each in signatures]
            if misfits and all(misfits):
                if name in STATE_METHODS:
                    return f"{name} {misfits[0]}"
                expected = self._written(name, self._hooks[name])
                found = self._written(name, signatures[0])
                return f"{name} {misfits[0]}. Expected: {expected}. Found: {found}"
        return None

    def _misfit(self, name: str, found: CallableType, *, is_method: bool) -> str | None:
        try:
            if name in STATE_METHODS:
                match_state_method(name, members.parameters_of(found))
                return None
            expected = self._hooks[name]
            names = [each.name for each in members.parameters_of(expected)]
            by_position = match_signature(name, names, members.parameters_of(found))
        except SignatureMismatch as mismatch:
            return str(mismatch)
        for index, (parameter, passed) in enumerate(zip(names, expected.arg_types, strict=True)):
            if index < by_position:
                formal = found.argument_by_position(index)
            else:
                formal = found.argument_by_name(parameter)
            taken = erase_typevars(formal.typ) if formal else ANY
            if problem := self._argument_problem(name, parameter, passed, taken):
                return problem
        return (
            RETURNS_A_VALUE
            if is_method and name in HOOKS and members.is_value(found.ret_type)
            else None
        )

    def _argument_problem(self, hook: str, name: str, passed: Type, taken: Type) -> str | None:
        if hook in HOOKS and name == "model":
            if self._takes_model(taken):
                return None
            return self._mismatch("model", taken)
        if hook in HOOKS and hook.startswith("on_training") and name in _BATCH_PARAMETERS:
            return None if self._takes("batch", taken) else self._mismatch("batch", taken)
        if hook in HOOKS and name in _MAY_BE_NARROWED:
            if name == "optimizer" and (
                optimizer := syntax.class_called(self._checker, _OPTIMIZER)
            ):
                passed = syntax.instance_of(optimizer)
            if any(members.narrows(each, passed) for each in types.flatten_nested_unions([taken])):
                fits = name != "optimizer" or self._takes("optimizer", taken)
                return None if fits else self._mismatch("optimizer", taken)
        if is_subtype(passed, taken):
            return None
        return f"takes {name!r} as {self.show(taken)}, but gets {self.show(passed)}"

    def _mismatch(self, role: str, taken: Type) -> str:
        known = self.types[role]
        here = "a torch.nn.Module" if members.is_any(known) else self.show(known)
        return f"is for the {role} {self.show(taken)}, but the {role} here is {here}"

    def _takes(self, role: str, taken: Type) -> bool:
        """Whether a parameter can take the group's batch or optimizer, which it may narrow."""
        known, proper = self.types[role], get_proper_type(taken)
        if isinstance(proper, Instance) and proper.type.fullname in (_OPTIMIZER, "builtins.object"):
            return True
        if role not in self._inferred:
            return is_subtype(known, taken)
        if not (members.may_be(known, taken) or members.may_be_combined(known, taken)):
            return False
        both = meet_types(known, taken)
        if not isinstance(both, types.UninhabitedType | types.NoneType):
            self.types[role] = both
        return True

    def _takes_model(self, taken: Type) -> bool:
        model, proper = self.types["model"], get_proper_type(taken)
        if isinstance(proper, Instance) and proper.type.has_base(_DDP):
            return True  # Cosmos hands some hooks the wrapper, which says nothing of what it wraps.
        if members.is_any(model):
            if not isinstance(proper, Instance) or proper.type.fullname in (
                _MODULE,
                "builtins.object",
            ):
                return True
            if proper.type.has_base(_MODULE):
                self.types["model"] = taken
            return not proper.type.fullname.startswith("builtins.")
        if "model" in self._inferred and not is_subtype(model, taken):
            if is_subtype(taken, model):
                self.types["model"] = taken
                return True
            # The real model may well fit a Protocol or a mixin that its known class does not.
            return not (isinstance(proper, Instance) and proper.type.has_base(_MODULE))
        return is_subtype(model, taken)

    def _written(self, name: str, signature: CallableType) -> str:
        bare = signature.copy_modified(name=name, definition=None)
        return pretty_callable(bare, self._checker.options, skip_self=True)
