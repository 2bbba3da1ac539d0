"""The mypy plugin: `plugins = ["corehooks.mypy"]`. It imports no torch.

A union of one-hook Protocols accepts a class for one right hook, whatever its others are. So this
judges each callback class where it is written, as the run-time checker does. Where callbacks are
handed over, it takes mypy's own check away and judges them for that group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from mypy.build import PRI_MED
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.expandtype import expand_type
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import CallExpr, Context, Expression, IndexExpr, MemberExpr, MypyFile, TypeInfo
from mypy.options import Options
from mypy.plugin import (
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
    ReportConfigContext,
)
from mypy.subtypes import is_subtype
from mypy.types import CallableType, Instance, Type, TypeVarType, get_proper_type
from mypy.typevars import fill_typevars

from corehooks.core import _names
from corehooks.core._contract import HOOKS
from corehooks.typing import classes, environment, members, syntax
from corehooks.typing.judge import Judge
from corehooks.typing.members import ANY

__all__ = ["plugin"]
__version__: str  # The daemon starts afresh when this changes.

_CODE = ErrorCode("callback", "Check corehooks callbacks", "corehooks")
_GROUP, _TRAINER = "corehooks.run.group.CallbackGroup", "corehooks.train.trainer.Trainer"
_TAKERS = (_GROUP, _TRAINER, "corehooks.bridges._base.Bridge")
_COSMOS_BRIDGE = "corehooks.bridges.cosmos._bridge.CosmosBridge"
_FUNCTION_CALLBACK = "corehooks.callbacks.function.FunctionCallback"
_DECORATORS = ("corehooks.core.check.callback", "corehooks.core.check._Mark.__call__")

Call = FunctionContext | MethodContext


class _CorehooksPlugin(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        environment.require_corehooks(options)

    def report_config_data(self, ctx: ReportConfigContext) -> str:
        """The plugin's digest. mypy's cache drops each file's verdict when the digest differs."""
        return __version__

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
        if info is None or not classes.has_hook(info):
            return None
        owner = info.get_containing_type_info("__init__")
        takes_functions = owner and owner.fullname == _FUNCTION_CALLBACK
        return _check_keywords if takes_functions else _check_where_expected

    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        """Makes a file that may hold a callback depend on our Protocols, which judge it."""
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
        return _check_training if self._is_method(fullname, _TRAINER, "fit", "loop") else None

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

    def _is_method(self, fullname: str, base: str, *methods: str) -> bool:
        owner, _, name = fullname.rpartition(".")
        info = self._class(owner) if name in methods else None
        return info is not None and info.has_base(base)


def plugin(version: str) -> type[Plugin]:
    global __version__
    __version__ = environment.digest_of_rules()  # Not at import: the daemon outlives an upgrade.
    return _CorehooksPlugin


def _is_class_statement(fullname: str) -> bool:
    """Whether the call stands for a class statement, of which mypy checks one for each class."""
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


def _type_arguments(holder: Type) -> Sequence[Type]:
    """The model, batch and optimizer of a group, a Trainer or a bridge."""
    proper = get_proper_type(holder)
    if isinstance(proper, Instance):
        for base in proper.type.mro:
            if base.fullname in _TAKERS:
                return map_instance_to_supertype(proper, base).args
    return ANY, ANY, ANY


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
    judge = Judge(checker, _type_arguments(built), hooks, require, protocols=marked)
    for expression, callback in elements:
        if not (takes_entries and _is_config_entry(callback)):
            _report(call, judge.problems(callback), expression)
    is_annotated = isinstance(call.context, CallExpr) and isinstance(call.context.callee, IndexExpr)
    if is_annotated or not isinstance(built, Instance):
        return built
    # Each type is the narrowest that the callbacks ask for. A subclass may have fixed some.
    generic = fill_typevars(built.type)
    values = dict(zip((each.id for each in built.type.defn.type_vars), built.args, strict=False))
    for variable, inferred in zip(_type_arguments(generic), judge.types.values(), strict=True):
        if isinstance(variable, TypeVarType):
            values[variable.id] = inferred
    return expand_type(generic, values)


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
        others = [each for _, each in syntax.elements(checker, first)] if first else []
        marked = _marked_hooks(checker, [callback, *others])
        arguments = _type_arguments(call.type)
        judge = Judge(checker, arguments, hooks, require, more_hooks=not known, protocols=marked)
        _report(call, judge.problems(callback), given)
    return call.default_return_type


def _check_training(call: MethodContext) -> Type:
    """Checks the arguments of `Trainer.fit` or `Trainer.loop` against what the callbacks take."""
    checker = _checker(call)
    judge = Judge(checker, _type_arguments(call.type))
    for role, name in {"model": "model", "batch": "train_loader", "optimizer": "optimizer"}.items():
        given, wanted = _argument(call, name), judge.types[role]
        if given is None or members.is_any(wanted):
            continue
        with checker.msg.filter_errors():  # mypy has reported what is wrong with the argument.
            found = _what_hooks_get(checker, role, given)
        if not members.may_be(found, wanted):
            problem = f"The callbacks are for the {role} {judge.show(wanted)}"
            _report(call, [f"{problem}, not {judge.show(found)}"], given)
    return call.default_return_type


def _what_hooks_get(checker: TypeChecker, role: str, argument: Expression) -> Type:
    given = get_proper_type(checker.get_expression_type(argument))
    if role == "model":
        # torch's own classes may be wrappers or base classes of the right model.
        ours = isinstance(given, Instance) and not given.type.fullname.startswith("torch.")
        return given if ours else ANY
    if role == "batch" and is_subtype(given, checker.named_generic_type("typing.Iterable", [ANY])):
        return checker.analyze_iterable_item_type_without_expression(given, argument)[1]
    return members.built_by(given)


def _check_keywords(call: FunctionContext) -> Type:
    """Each keyword of `FunctionCallback` must be a hook."""
    for name in dict(zip(call.callee_arg_names, call.arg_names, strict=False)).get("functions", []):
        if name is not None and name not in HOOKS:
            _report(call, [_names.complaint(name, HOOKS)], call.context)
    return call.default_return_type


def _check_class(call: Call) -> Type:
    checker = _checker(call)
    info = checker.tscope.classes[-1] if checker.tscope.classes else None
    if info and call.context.line <= info.defn.line:  # Not a call in one of its methods.
        environment.recheck_on_change(checker, info)
        # What a base has wrong is reported there.
        known = {each for base in info.bases for each in _problems_of_class(checker, base.type)}
        for name, problem in _problems_of_class(checker, info):
            symbol = info.names.get(name)
            if symbol or (name, problem) not in known:
                node = symbol.node if symbol else None
                where = node if node and node.line >= 0 else syntax.field(info, name) or info.defn
                _report(call, [f"{info.name}.{problem}"], where)
        if classes.is_marked(info) and not info.is_protocol and not info.has_base(_GROUP):
            _report(call, Judge(checker).problems_of_whole(info), info.defn)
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
    judge = Judge(checker, more_hooks=unreadable or not is_marked, protocols=protocols)
    return list(judge.problems_by_member(instance))


def _check_where_expected(call: FunctionContext) -> Type:
    """Judges what is made where a callback is expected, unless its class was judged."""
    checker, made = _checker(call), get_proper_type(call.default_return_type)
    if not isinstance(made, Instance) or not classes.is_expected(call.api.type_context[-1]):
        return call.default_return_type
    if not (classes.is_marked(made.type) or classes.looks_like_ours(made.type)):
        _report(call, Judge(checker, more_hooks=True).problems(made), call.context)
    return call.default_return_type
