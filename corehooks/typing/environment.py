"""Keeps mypy's settings, cache and daemon from hiding a mistake."""

from __future__ import annotations

import hashlib
from pathlib import Path

from mypy.build import default_data_dir
from mypy.checker import TypeChecker
from mypy.errors import CompileError
from mypy.modulefinder import FindModuleCache, compute_search_paths
from mypy.nodes import TypeInfo
from mypy.options import Options
from mypy.server.trigger import make_trigger, make_wildcard_trigger

from corehooks.typing import classes


def require_corehooks(options: Options) -> None:
    """Ends the run if mypy will not read corehooks. All our names would be Any, and pass."""
    finder = FindModuleCache(compute_search_paths([], options, default_data_dir()), None, options)
    for module in ("corehooks", *classes.HOMES_OF_HOOKS):
        if not isinstance(finder.find_module(module), str):
            fix = "Install it for the Python that mypy checks, and leave out --no-site-packages"
        elif options.clone_for_module(module).follow_imports in ("skip", "error"):
            fix = 'Set follow_imports = "silent" for the modules "corehooks.*"'
        else:
            continue
        raise CompileError([f"corehooks.mypy: error: mypy cannot see corehooks. {fix}"])


def digest_of_rules() -> str:
    """A hash of our version and of the plugin's code, which also changes between releases."""
    package = Path(__file__).parent.parent
    files = [*package.glob("*.py"), *package.glob("core/*.py"), *package.glob("typing/*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def recheck_on_change(checker: TypeChecker, info: TypeInfo) -> None:
    """Has the daemon check this place again when any member of the class or of a base changes.

    By itself it follows only the members that the code names, and no code names a hook.
    """
    targets = {checker.tscope.current_target()}
    if classes.has_hook(info):  # Then also each place that uses the class.
        targets.add(make_trigger(info.fullname))
    for base in info.mro[:-1]:
        trigger = make_wildcard_trigger(base.fullname)
        checker.tree.plugin_deps.setdefault(trigger, set()).update(targets)
