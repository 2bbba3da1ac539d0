"""The mypy plugin: `plugins = ["corehooks.mypy"]`. It imports no torch.

A union of one-hook Protocols accepts a class for one right hook, whatever its others are. So where
callbacks are handed over, this takes mypy's own check of them away and judges each as the run-time
checker does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.lookup import lookup_fully_qualified
from mypy.nodes import CallExpr, Context, Expression, MemberExpr, TypeInfo
from mypy.plugin import (
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
)
from mypy.subtypes import is_subtype
from mypy.types import CallableType, Instance, Type, flatten_nested_unions, get_proper_type

from corehooks.typing import syntax
from corehooks.typing.judge import ANY, CALLBACK, Judge

__all__ = ["plugin"]

_CODE = ErrorCode("callback", "Check corehooks callbacks", "corehooks")
_GROUP, _TRAINER = "corehooks.run.group.CallbackGroup", "corehooks.train.trainer.Trainer"
_TAKERS = (_GROUP, _TRAINER, "corehooks.bridges._base.Bridge")
_COSMOS_BRIDGE = "corehooks.bridges.cosmos._bridge.CosmosBridge"
_DECORATORS = ("corehooks.core.check.callback", "corehooks.core.check._Mark.__call__")

Call = FunctionContext | MethodContext


class _CorehooksPlugin(Plugin):
    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], CallableType] | None:
        return _accept_anything if self._takes_callbacks(fullname) else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        if fullname in _DECORATORS:
            return _check_class
        if self._is_method(fullname, CALLBACK, "__init_subclass__"):
            return _check_class
        return _check_construction if self._takes_callbacks(fullname) else None

    def get_class_decorator_hook_2(self, fullname: str) -> Callable[[ClassDefContext], bool] | None:
        return _remember_hooks if fullname == _DECORATORS[0] else None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], CallableType] | None:
        return _accept_anything if self._is_method(fullname, _GROUP, "add") else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        if fullname in _DECORATORS or self._is_method(fullname, CALLBACK, "__init_subclass__"):
            return _check_class
        if self._is_method(fullname, _GROUP, "add"):
            return _check_add
        return _check_fit if self._is_method(fullname, _TRAINER, "fit") else None

    def _class(self, fullname: str) -> TypeInfo | None:
        symbol = self.lookup_fully_qualified(fullname) if "." in fullname else None
        return symbol.node if symbol and isinstance(symbol.node, TypeInfo) else None

    def _takes_callbacks(self, fullname: str) -> bool:
        info = self._class(fullname)
        # A subclass with a constructor of its own may mean something else by `callbacks`.
        owner = info and info.get_containing_type_info("__init__")
        return bool(
            owner and owner.fullname.startswith("corehooks.") and any(map(owner.has_base, _TAKERS))
        )

    def _is_method(self, fullname: str, base: str, method: str) -> bool:
        owner, _, name = fullname.rpartition(".")
        info = self._class(owner) if name == method else None
        return info is not None and info.has_base(base)


def plugin(version: str) -> type[Plugin]:
    return _CorehooksPlugin


def _remember_hooks(context: ClassDefContext) -> bool:
    """Stores `@callback(hooks=)` with the class, where other files find it, also in the cache."""
    if protocol := syntax.class_named(syntax.keyword(context.reason, "hooks")):
        context.cls.info.metadata["corehooks"] = {"hooks": protocol.fullname}
    return True


def _marked_hooks(checker: TypeChecker, callbacks: Iterable[Type]) -> list[TypeInfo]:
    """The Protocols that these callbacks' classes name in `@callback(hooks=)`."""
    protocols = []
    for callback in callbacks:
        for option in map(get_proper_type, flatten_nested_unions([callback])):
            bases = option.type.mro if isinstance(option, Instance) else []
            names = [
                base.metadata["corehooks"]["hooks"]
                for base in bases
                if "corehooks" in base.metadata
            ]
            symbol = lookup_fully_qualified(names[0], checker.modules) if names else None
            if symbol and isinstance(symbol.node, TypeInfo):
                protocols.append(symbol.node)
    return protocols


def _accept_anything(context: FunctionSigContext | MethodSigContext) -> CallableType:
    signature = context.default_signature
    anything = context.api.named_generic_type("builtins.object", [])
    replacements = {
        "callback": anything,
        "callbacks": context.api.named_generic_type("typing.Iterable", [anything]),
    }
    pairs = zip(signature.arg_names, signature.arg_types, strict=True)
    return signature.copy_modified(arg_types=[replacements.get(n or "", t) for n, t in pairs])


def _checker(call: Call) -> TypeChecker:
    assert isinstance(call.api, TypeChecker)
    return call.api


def _argument(call: Call, name: str) -> Expression | None:
    given = dict(zip(call.callee_arg_names, call.args, strict=False)).get(name)
    return given[0] if given else None


def _model_of(holder: Type) -> Type:
    proper = get_proper_type(holder)
    return proper.args[0] if isinstance(proper, Instance) and proper.args else ANY


def _report(call: Call, problems: list[str], where: Context) -> None:
    for problem in problems:
        call.api.fail(problem, where, code=_CODE)


def _check_construction(call: FunctionContext) -> Type:
    checker, built = _checker(call), get_proper_type(call.default_return_type)
    given = _argument(call, "callbacks")
    takes_entries = isinstance(built, Instance) and built.type.has_base(_COSMOS_BRIDGE)
    elements = list(syntax.elements(checker, given)) if given else []
    marked = _marked_hooks(checker, (callback for _, callback in elements))
    hooks, require = _argument(call, "hooks"), _argument(call, "require")
    judge = Judge(checker, _model_of(built), hooks, require, protocols=marked)
    for expression, callback in elements:
        if not (takes_entries and _is_config_entry(callback)):
            _report(call, judge.problems(callback), expression)
    # Without an annotation, the model type is the narrowest that the callbacks ask for.
    if isinstance(built, Instance) and len(built.args) == 1:
        return built.copy_modified(args=[judge.model])
    return built


def _is_config_entry(given: Type) -> bool:
    proper = get_proper_type(given)
    return isinstance(proper, Instance) and proper.type.has_base("typing.Mapping")


def _check_add(call: MethodContext) -> Type:
    checker, given = _checker(call), _argument(call, "callback")
    callee = call.context.callee if isinstance(call.context, CallExpr) else None
    built = syntax.definition(checker, callee.expr) if isinstance(callee, MemberExpr) else None
    # The group's own hooks are no part of its type, so they are read off its construction.
    known = isinstance(built, CallExpr) and syntax.class_named(built.callee) is not None
    hooks, require = (syntax.keyword(built, name) for name in ("hooks", "require"))
    if given is not None:
        callback = checker.get_expression_type(given)
        first = built.args[0] if known and isinstance(built, CallExpr) and built.args else None
        members = [each for _, each in syntax.elements(checker, first)] if first else []
        marked = _marked_hooks(checker, [callback, *members])
        model = _model_of(call.type)
        judge = Judge(checker, model, hooks, require, more_hooks=not known, protocols=marked)
        _report(call, judge.problems(callback), given)
    return call.default_return_type


def _check_fit(call: MethodContext) -> Type:
    given, wanted = _argument(call, "model"), _model_of(call.type)
    model = get_proper_type(_checker(call).get_expression_type(given)) if given else None
    # torch's own classes may be wrappers or base classes of the right model.
    ours = isinstance(model, Instance) and not model.type.fullname.startswith("torch.")
    if given and model and ours and not (is_subtype(model, wanted) or is_subtype(wanted, model)):
        judge = Judge(_checker(call), wanted)
        problem = f"The callbacks are for the model {judge.show(wanted)}, not {judge.show(model)}"
        _report(call, [problem], given)
    return call.default_return_type


def _check_class(call: Call) -> Type:
    checker = _checker(call)
    info = syntax.class_at(checker, call.context.line)
    if info is None or info.has_base(_GROUP) or info.is_protocol:
        return call.default_return_type
    marks = [each for each in info.defn.decorators if isinstance(each, CallExpr)]
    hooks = next(filter(None, (syntax.keyword(mark, "hooks") for mark in marks)), None)
    inherited = [base for base in info.mro if base.is_protocol]
    marked = _marked_hooks(checker, [syntax.instance_of(info)])
    judge = Judge(checker, ANY, hooks, protocols=[*inherited, *marked])
    for name, problem in judge.problems_by_member(syntax.instance_of(info)):
        symbol = info.names.get(name)
        if symbol or not name:  # An inherited member is reported where it is written.
            _report(call, [problem], symbol.node if symbol and symbol.node else info.defn)
    return call.default_return_type
