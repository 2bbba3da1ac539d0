"""Hooks, the checker, the dispatcher and the group. It knows no callback, loop or kernel."""
