"""Which of a group's ranks run on this machine, by vLLM's flags for several machines."""

from dataclasses import dataclass

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.settings import WorkerSettings

# With these, one machine runs all ranks.
ONE_MACHINE = {
    name: getattr(WorkerSettings, name)
    for name in ("nnodes", "node_rank", "headless", "data_parallel_size_local", "data_parallel_start_rank")
}


@dataclass(frozen=True)
class NodeConfig:
    """One of several."""

    ranks: range
    place: str  # the flag that gives it those, with its value
    host: str  # where all meet
    port: int

    @property
    def is_first(self) -> bool:
        return self.ranks.start == 0

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def find_machine(settings: WorkerSettings) -> NodeConfig | None:
    """None if the flags name no other machine."""
    replica = settings.tensor_parallel_size * settings.pipeline_parallel_size
    everyone = range(replica * settings.data_parallel_size)
    if settings.node_rank >= settings.nnodes:
        raise StartupError(f"--node-rank {settings.node_rank} must be below --nnodes {settings.nnodes}.")
    if settings.data_parallel_size_local == 0:
        raise StartupError(
            "--data-parallel-size-local 0 is not supported. On a machine without ranks, run "
            "`fourstroke gateway`, `scheduler` and `detok`, with --worker-address."
        )
    if settings.nnodes > 1:
        ranks, port = _by_node(settings, len(everyone), replica), settings.master_port
        place = f"--node-rank {settings.node_rank}"
    else:
        ranks, port = _by_replica(settings, replica), settings.data_parallel_rpc_port
        place = f"--data-parallel-start-rank {ranks.start // replica}"
    if settings.headless and ranks.start == 0:
        raise StartupError(
            "--headless is for the machines after the first: give --nnodes and --node-rank, or "
            "--data-parallel-start-rank. `fourstroke worker` runs the first ranks without the API."
        )
    return None if ranks == everyone else NodeConfig(ranks, place, _host(settings), port)


def _by_node(settings: WorkerSettings, ranks: int, replica: int) -> range:
    count, spare = divmod(ranks, settings.nnodes)
    if spare:
        raise StartupError(
            f"--nnodes {settings.nnodes} does not divide {ranks}, the product of the tensor-, pipeline- and "
            "data-parallel sizes."
        )
    first = settings.node_rank * count
    for flag, given, implied in (
        ("--data-parallel-size-local", settings.data_parallel_size_local, max(count // replica, 1)),
        ("--data-parallel-start-rank", settings.data_parallel_start_rank, first // replica),
    ):
        if given not in (None, implied):
            raise StartupError(
                f"{flag} {given} contradicts --nnodes {settings.nnodes} and --node-rank "
                f"{settings.node_rank}, which make it {implied}."
            )
    return range(first, first + count)


def _by_replica(settings: WorkerSettings, replica: int) -> range:
    total, first = settings.data_parallel_size, settings.data_parallel_start_rank or 0
    if first and settings.data_parallel_size_local is None:
        raise StartupError("--data-parallel-start-rank needs --data-parallel-size-local.")
    count = settings.data_parallel_size_local or total
    if first + count > total:
        start = f" from --data-parallel-start-rank {first}" if first else ""
        raise StartupError(f"--data-parallel-size-local {count}{start} exceeds --data-parallel-size {total}.")
    return range(first * replica, (first + count) * replica)


def _host(settings: WorkerSettings) -> str:
    host = settings.data_parallel_address or settings.master_addr
    if settings.master_addr not in (host, WorkerSettings.master_addr):
        raise StartupError(
            f"--master-addr {settings.master_addr} and --data-parallel-address {host} differ; "
            "both name the first machine."
        )
    return host
