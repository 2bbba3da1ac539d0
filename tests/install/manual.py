import re

from tests.helpers import ROOT


def line_of(page, pattern):
    """The one command on that page which matches as a whole."""
    commands = re.findall(r"(?m)^[^#\n]*install[^#\n]*", (ROOT / page).read_text())
    (line,) = {each.strip() for each in commands if re.fullmatch(pattern, each.strip())}
    return line
