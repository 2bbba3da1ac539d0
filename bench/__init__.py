"""Checks each contender, then times them in turn. Run it with `make bench`."""
