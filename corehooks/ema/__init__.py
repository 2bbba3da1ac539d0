"""Averages of weights. Knows no hook and no particular optimizer."""
