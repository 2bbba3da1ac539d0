"""Checks our ops against plain torch and times both, for `corehooks bench` and for bench/."""
