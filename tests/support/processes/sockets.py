"""A look at sockets that does not wait."""

import selectors


def readable(sockets):
    """Those that have something to read now."""
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(0)]
