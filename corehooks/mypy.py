"""The mypy plugin: `plugins = ["corehooks.mypy"]`. It imports no torch.

A union of one-hook Protocols accepts a class for one right hook, whatever its others are. So this
judges each callback class where it is written, as the run-time checker does. Where callbacks are
handed over, it takes mypy's own check away and judges them for that group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mypy.build import PRI_MED
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.nodes import CallExpr, Context, Expression, MemberExpr, MypyFile, TypeInfo
from mypy.plugin import (
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
)
from mypy.subtypes import is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from corehooks.core._contract import HOOKS
from corehooks.typing import classes, syntax
from corehooks.typing.judge import ANY, Judge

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
        if _is_class_statement(fullname):
            return _check_class
        if self._takes_callbacks(fullname):
            return _check_construction
        info = self._class(fullname)
        has_hook = info and any(not base.names.keys().isdisjoint(HOOKS) for base in info.mro)
        return _check_where_expected if has_hook else None

    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        """A callback need not import us, but it is judged by our Protocols."""
        is_ours = file.fullname.partition(".")[0] == "corehooks"
        if is_ours or not classes.may_hold_a_callback(file.path):
            return []
        return [(PRI_MED, classes.CALLBACK.rpartition(".")[0], -1)]

    def get_class_decorator_hook_2(self, fullname: str) -> Callable[[ClassDefContext], bool] | None:
        return _remember_mark if fullname == _DECORATORS[0] else None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], CallableType] | None:
        return _accept_anything if self._is_method(fullname, _GROUP, "add") else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        if _is_class_statement(fullname):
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


def _is_class_statement(fullname: str) -> bool:
    """mypy checks one of these calls for each class. A metaclass leaves only the decorator's."""
    return fullname.endswith(".__init_subclass__") or fullname in _DECORATORS


def _remember_mark(context: ClassDefContext) -> bool:
    """Stores `@callback` with the class, where other files find it, also in the cache."""
    protocol = syntax.class_named(syntax.keyword(context.reason, "hooks"))
    is_unreadable = protocol is None and isinstance(context.reason, CallExpr)
    mark = {"hooks": protocol and protocol.fullname, "more_hooks": is_unreadable}
    context.cls.info.metadata[classes.MARK] = mark
    return True


def _marked_hooks(checker: TypeChecker, callbacks: Iterable[Type]) -> list[TypeInfo]:
    return [each for callback in callbacks for each in classes.own_protocols(checker, callback)]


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
    info = checker.tscope.classes[-1] if checker.tscope.classes else None
    if info and call.context.line <= info.defn.line:  # Not a call in one of its methods.
        # What a base has wrong is reported there.
        known = {each for base in info.bases for each in _problems_of_class(checker, base.type)}
        for name, problem in _problems_of_class(checker, info):
            symbol = info.names.get(name)
            if symbol or (name, problem) not in known:
                node = symbol.node if symbol else None
                where = node if node and node.line >= 0 else syntax.field(info, name) or info.defn
                _report(call, [f"{info.name}.{problem}"], where)
        if classes.is_marked(info) and not info.is_protocol and not info.has_base(_GROUP):
            _report(call, Judge(checker, ANY).problems_of_whole(info), info.defn)
    return call.default_return_type


def _problems_of_class(checker: TypeChecker, info: TypeInfo) -> list[tuple[str, str]]:
    is_marked = classes.is_marked(info)
    if (
        info.is_protocol
        or info.has_base(_GROUP)
        or not (is_marked or classes.looks_like_ours(info))
    ):
        return []
    if syntax.class_called(checker, classes.CALLBACK) is None:
        return []
    instance = syntax.instance_of(info)
    protocols = [base for base in info.mro if base.is_protocol and base.module_name != "typing"]
    protocols += classes.own_protocols(checker, instance)
    # Without a mark, its group may know hooks of its own.
    unreadable = any(base.metadata.get(classes.MARK, {}).get("more_hooks") for base in info.mro)
    judge = Judge(checker, ANY, more_hooks=unreadable or not is_marked, protocols=protocols)
    return list(judge.problems_by_member(instance))


def _check_where_expected(call: FunctionContext) -> Type:
    """Judges what is made where a callback is expected, unless its class was judged."""
    checker, made = _checker(call), get_proper_type(call.default_return_type)
    if not isinstance(made, Instance) or not classes.is_expected(call.api.type_context[-1]):
        return call.default_return_type
    if not (classes.is_marked(made.type) or classes.looks_like_ours(made.type)):
        _report(call, Judge(checker, ANY, more_hooks=True).problems(made), call.context)
    return call.default_return_type
