"""The program that mpirun starts on each host. Other transports' ranks are forked."""

import os

from uccl_bench import internals
from uccl_bench.lab.rank import Rank

if __name__ == "__main__":
    Rank(int(os.environ[internals.MPIRUN.rank])).serve()
