"""`fourstroke serve --headless`: a machine that only runs ranks of the first machine's worker group."""

import logging

from fourstroke.cli.serve.supervisor import Supervisor

log = logging.getLogger(__name__)

READY_FILE = "ready"  # in the group's folder


class HeadlessSupervisor(Supervisor):
    """Its worker listens for nobody, and leaves a file once the whole group has started."""

    def _is_ready(self) -> bool:
        try:
            (self._group.folder / READY_FILE).unlink()
        except FileNotFoundError:
            return False
        return True

    def _announce(self) -> None:
        log.info("This machine's ranks are ready; the first machine serves the API")

    def _drain(self) -> None:
        """No request ends here."""
