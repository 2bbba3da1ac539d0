"""Hooks, the checker, the dispatcher and Run. It knows no callback, loop or kernel."""
