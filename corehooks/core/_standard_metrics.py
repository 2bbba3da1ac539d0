"""Pickles from the first release name this class. A group replaces it on loading."""


class StandardMetrics:
    pass
