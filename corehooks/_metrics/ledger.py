"""Pickles from the second release name this class. A Run drops it on loading."""


class Ledger:
    pass
