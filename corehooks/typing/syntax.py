"""Reads callbacks out of mypy's syntax tree, where their own types are still known."""

from __future__ import annotations

from collections.abc import Iterator

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.lookup import lookup_fully_qualified
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import Expression, Statement, TypeInfo
from mypy.server.subexpr import get_subexpressions
from mypy.types import Instance, TupleType, Type, get_proper_type
from mypy.typevars import fill_typevars_with_any


def elements(checker: TypeChecker, given: Expression) -> Iterator[tuple[Expression, Type]]:
    """The callbacks in a collection. mypy would join a mixed list's types to `object`."""
    written = definition(checker, given)
    if isinstance(written, nodes.ListExpr | nodes.TupleExpr | nodes.SetExpr):
        items = [
            (item.expr, True) if isinstance(item, nodes.StarExpr) else (item, False)
            for item in written.items
        ]
    elif isinstance(written, nodes.DictExpr):
        items = [(value, key is None) for key, value in written.items]
    elif isinstance(written, nodes.OpExpr) and written.op in ("+", "|"):
        items = [(written.left, True), (written.right, True)]
    elif isinstance(written, nodes.ConditionalExpr):
        items = [(written.if_expr, True), (written.else_expr, True)]
    else:
        yield from ((given, each) for each in _element_types(checker.get_expression_type(given)))
        return
    for item, unpacked in items:
        if unpacked:
            yield from elements(checker, item)
        else:
            yield from ((each, checker.get_expression_type(each)) for each in branches(item))


def branches(given: Expression) -> list[Expression]:
    if isinstance(given, nodes.ConditionalExpr):
        return branches(given.if_expr) + branches(given.else_expr)
    return [given]


def _element_types(collection: Type) -> list[Type]:
    proper = get_proper_type(collection)
    if isinstance(proper, TupleType):
        return proper.items
    if isinstance(proper, Instance):
        for name in ("typing.Mapping", "typing.Iterable"):
            for base in proper.type.mro:
                if base.fullname == name:
                    return [map_instance_to_supertype(proper, base).args[-1]]
    return []


def definition(checker: TypeChecker, expression: Expression) -> Expression:
    """What a variable of this file is assigned, if that happens just once. Else the expression."""
    if isinstance(expression, nodes.NameExpr) and isinstance(expression.node, nodes.Var):
        assignments = [
            (target, statement.rvalue)
            for statement in _statements(checker.tree.defs)
            if isinstance(statement, nodes.AssignmentStmt)
            for target in statement.lvalues
            if isinstance(target, nodes.NameExpr) and target.node is expression.node
        ]
        if len(assignments) == 1:
            target, value = assignments[0]
            # A parameter or a loop's variable has had another value before.
            if target.is_new_def and value.line < expression.line:
                return value
    return expression


def _statements(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        owner = statement.func if isinstance(statement, nodes.Decorator) else statement
        for field in ("body", "bodies", "defs", "handlers", "else_body", "finally_body"):
            blocks = getattr(owner, field, None)
            for block in blocks if isinstance(blocks, list) else [blocks]:
                if isinstance(block, nodes.Block):
                    yield from _statements(block.body)


def _body_of(checker: TypeChecker, info: TypeInfo) -> list[Statement]:
    """A class's statements. Empty for another file's class, which mypy may not have read."""
    return info.defn.defs.body if info.module_name == checker.tree.fullname else []


def priority_keys(checker: TypeChecker, info: TypeInfo) -> Iterator[str]:
    """The keys of a `priority` that is written out, in the class or in a method."""
    for statement in _statements(
        _body_of(checker, info.get_containing_type_info("priority") or info)
    ):
        if isinstance(statement, nodes.AssignmentStmt) and _is_priority(statement.lvalues[0], info):
            for each in get_subexpressions(statement.rvalue):
                if isinstance(each, nodes.IndexExpr | nodes.ConditionalExpr):
                    break  # Its dicts may be there to choose from.
                if isinstance(each, nodes.DictExpr):
                    yield from (
                        key.value for key, _ in each.items if isinstance(key, nodes.StrExpr)
                    )


def _is_priority(target: Expression, info: TypeInfo) -> bool:
    if isinstance(target, nodes.MemberExpr):
        return target.name == "priority" and getattr(target.expr, "name", "") == "self"
    symbol = info.get("priority")
    return isinstance(target, nodes.NameExpr) and symbol is not None and target.node is symbol.node


def may_be_used(checker: TypeChecker, info: TypeInfo, name: str) -> bool:
    """Whether this file mentions the method, or another file that may do so defines it."""
    if any(name in base.names and not _body_of(checker, base) for base in info.mro):
        return True
    return any(
        (isinstance(each, nodes.MemberExpr | nodes.NameExpr) and each.name == name)
        or (isinstance(each, nodes.StrExpr) and each.value == name)
        for each in get_subexpressions(checker.tree)
    )


def is_declared(checker: TypeChecker, name: str) -> bool:
    """Whether a Protocol that this file defines or imports has such a member."""
    known = (symbol.node for symbol in checker.tree.names.values())
    return any(isinstance(each, TypeInfo) and each.is_protocol and each.get(name) for each in known)


def is_property(node: nodes.FuncBase | nodes.Decorator) -> bool:
    return node.func.is_property if isinstance(node, nodes.Decorator) else node.is_property


def parameter_names(node: object) -> list[str]:
    """The parameter names of a method as it is written, without `self`."""
    function = node.func if isinstance(node, nodes.Decorator) else node
    if not isinstance(function, nodes.FuncDef):
        return []
    return [name or "" for name in function.arg_names[0 if function.is_static else 1 :]]


def field(info: TypeInfo, name: str) -> Statement | None:
    """Where a dataclass's field is written. Its symbol has no line."""
    for statement in info.defn.defs.body:
        targets = statement.lvalues if isinstance(statement, nodes.AssignmentStmt) else []
        if any(getattr(target, "name", None) == name for target in targets):
            return statement
    return None


def class_called(checker: TypeChecker, fullname: str) -> TypeInfo | None:
    symbol = lookup_fully_qualified(fullname, checker.modules)
    return symbol.node if symbol and isinstance(symbol.node, TypeInfo) else None


def class_named(expression: Expression | None) -> TypeInfo | None:
    if isinstance(expression, nodes.IndexExpr):
        expression = expression.base
    node = expression.node if isinstance(expression, nodes.RefExpr) else None
    return node if isinstance(node, TypeInfo) else None


def keyword(call: Expression | None, name: str) -> Expression | None:
    if isinstance(call, nodes.CallExpr):
        return dict(zip(call.arg_names, call.args, strict=True)).get(name)
    return None


def instance_of(info: TypeInfo) -> Instance:
    filled = fill_typevars_with_any(info)
    return filled if isinstance(filled, Instance) else filled.partial_fallback
