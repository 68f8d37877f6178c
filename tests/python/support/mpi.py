"""Starts the ranks of a job on this machine, with Open MPI."""

# Ranks talk through shared memory alone, and may outnumber the cores.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]


def launcher(ranks: int) -> list[str]:
    """Returns the words that go before a command to run it on this many ranks. One rank is a plain process."""
    return [*MPIRUN, "-n", str(ranks)] if ranks > 1 else []
