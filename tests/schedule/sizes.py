"""How many cases the random tests try: a sample in `make check`, and all in `make sweep`."""

import os

VARIABLE = "CRONROUTE_FULL_SIZE"


def size(*, quick, full):
    return full if os.environ.get(VARIABLE) else quick
