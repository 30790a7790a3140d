"""The white space that templates put round reasoning and calls is markup, and no part of the message."""


class Margins:
    """Passes on one kind of text, and holds back the white space that may prove to be markup."""

    def __init__(self, drops_first: bool, holds_last: bool) -> None:
        self.drops_first = drops_first  # the blank lines before the first word; its indentation stays
        self._holds_last = holds_last  # the new lines after the last word
        self._held: list[str] = []
        self._before_call: str | None = None  # what was held when a call came, until a word follows
        self._begun = False

    def feed(self, text: str) -> str:
        if self._begun and not self._holds_last:
            return text
        if self._is_undecided(text):
            self._held.append(text)
            return ""
        text, self._held = "".join(self._held) + text, []
        if self.drops_first and not self._begun:
            text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
        text, self._before_call = (self._before_call or "") + text, None
        self._begun = True
        kept = text.rstrip("\n") if self._holds_last else text
        self._held.append(text[len(kept) :])
        return kept

    def meet_call(self) -> None:
        """Of the white space round a row of calls, only its ends are kept, and only between words."""
        if self._before_call is None:
            self._before_call = "".join(self._held) if self._begun else ""
        self._held = []
        self.drops_first = True

    def release(self) -> str:
        """The text has ended."""
        is_markup = self._before_call is not None or (self.drops_first and not self._begun)
        return "" if is_markup else "".join(self._held)

    def _is_undecided(self, text: str) -> bool:
        if self._before_call is not None or (not self._begun and (self.drops_first or self._holds_last)):
            return not text.strip()
        return not (text.strip("\n") if self._holds_last else text)
