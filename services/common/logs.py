"""One log format for all services, which share a terminal under `serve`."""

import logging


def configure_logging(service: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {service:<9} %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("fourstroke").setLevel(level.upper())
