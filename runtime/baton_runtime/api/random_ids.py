"""Ids that are unique, and need not be secret."""

import random

# `uuid4` makes a system call, which also hands the interpreter to any busy thread. And the ids would reveal
# the state of the module's own generator, from which sampling seeds come.
_generator = random.Random()


def random_id() -> str:
    return f"{_generator.getrandbits(128):032x}"
