"""Pickles from the first release name this class. It held only a cache."""


class Sweep:
    def __init__(self, job: str) -> None:
        pass
