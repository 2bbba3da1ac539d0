"""Reads callbacks out of mypy's syntax tree, where their own types are still known."""

from __future__ import annotations

from collections.abc import Iterator

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import Expression, Statement, TypeInfo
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
    else:
        yield from ((given, each) for each in _element_types(checker.get_expression_type(given)))
        return
    for item, unpacked in items:
        if unpacked:
            yield from elements(checker, item)
        else:
            yield item, checker.get_expression_type(item)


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
        values = [
            statement.rvalue
            for statement in _statements(checker.tree.defs)
            if isinstance(statement, nodes.AssignmentStmt)
            for target in statement.lvalues
            if isinstance(target, nodes.NameExpr) and target.node is expression.node
        ]
        if (
            len(values) == 1
            and values[0].line < expression.line
            and not expression.node.is_argument
        ):
            return values[0]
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


def class_at(checker: TypeChecker, line: int) -> TypeInfo | None:
    """The class whose header or decorator is on the line."""
    for statement in _statements(checker.tree.defs):
        if isinstance(statement, nodes.ClassDef) and any(
            node.line == line for node in (statement, *statement.decorators)
        ):
            return statement.info
    return None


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
