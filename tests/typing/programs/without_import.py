"""A callback need not import corehooks to be checked."""


class Announce:
    def on_train_start(self, model: object, iteration: int = 0) -> None: ...
    def on_trian_end(self, model: object, iteration: int = 0) -> None: ...  # 'on_train_end'?
