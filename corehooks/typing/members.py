"""What mypy knows of a class's members, in the terms of core/_contract.py."""

from __future__ import annotations

from inspect import Parameter

from mypy import nodes, types
from mypy.erasetype import erase_typevars
from mypy.meet import is_overlapping_types
from mypy.nodes import TypeInfo
from mypy.subtypes import find_member, is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from corehooks.core._contract import STATE_METHODS
from corehooks.typing import syntax

ANY = types.AnyType(types.TypeOfAny.special_form)
_KINDS = {
    nodes.ARG_POS: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_OPT: Parameter.POSITIONAL_OR_KEYWORD,
    nodes.ARG_STAR: Parameter.VAR_POSITIONAL,
    nodes.ARG_NAMED: Parameter.KEYWORD_ONLY,
    nodes.ARG_NAMED_OPT: Parameter.KEYWORD_ONLY,
    nodes.ARG_STAR2: Parameter.VAR_KEYWORD,
}


def declared(protocol: TypeInfo | None) -> dict[str, CallableType]:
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


def signatures_of(member: Type) -> list[CallableType] | None:
    """The signatures of a member.

    None if it cannot be called; empty if nothing is known, or the hook is switched off.
    """
    proper = get_proper_type(member)
    if isinstance(proper, Instance):
        call = find_member("__call__", proper, proper)
        return None if call is None else signatures_of(call)
    return proper.items if isinstance(proper, types.FunctionLike) else []


def parameters_of(signature: CallableType) -> list[Parameter]:
    return [
        Parameter(
            name or f"_{index}",
            _KINDS[kind],
            default=None if kind.is_optional() else Parameter.empty,
        )
        for index, (name, kind) in enumerate(
            zip(signature.arg_names, signature.arg_kinds, strict=True)
        )
    ]


def owner_of(info: TypeInfo, name: str) -> TypeInfo | None:
    """The class whose member is called. Our Protocols' no-ops do not count."""
    owners = (base for base in info.mro if name in base.names)
    return next((base for base in owners if base.module_name != "corehooks.core.protocols"), None)


def is_function(given: Type | None) -> bool:
    return isinstance(get_proper_type(given), types.FunctionLike)


def returns_to_the_caller(node: object) -> bool:
    """Whether a function's coroutine or generator gets past its decorators without being run."""
    if not isinstance(node, nodes.Decorator):
        return True
    decorated = get_proper_type(node.var.type)
    return isinstance(decorated, CallableType) and is_value(decorated.ret_type)


def is_value(returned: Type) -> bool:
    proper = get_proper_type(returned)
    if isinstance(proper, Instance):
        return proper.type.fullname != "builtins.object"
    return not isinstance(proper, types.NoneType | types.AnyType | types.UninhabitedType)


def is_any(given: Type) -> bool:
    return isinstance(get_proper_type(given), types.AnyType)


def may_be(given: Type, wanted: Type) -> bool:
    """Whether a value of the one type can be of the other too."""
    return is_subtype(given, wanted) or is_overlapping_types(given, wanted)


def may_be_combined(*wanted: Type) -> bool:
    """Whether one value may have both types, as each only asks for some attributes or keys."""
    options = list(map(get_proper_type, types.flatten_nested_unions(wanted)))
    has_protocol = any(isinstance(each, Instance) and each.type.is_protocol for each in options)
    return has_protocol or sum(isinstance(each, types.TypedDictType) for each in options) > 1


def built_by(given: Type) -> Type:
    """The type that a function or class returns, or the type itself if it cannot be called."""
    signatures = signatures_of(given)
    if signatures is None:
        return given
    return erase_typevars(signatures[0].ret_type) if len(signatures) == 1 else ANY


def narrows(taken: Type, passed: Type) -> bool:
    proper = get_proper_type(taken)
    return is_subtype(taken, passed) or (isinstance(proper, Instance) and proper.type.is_protocol)
