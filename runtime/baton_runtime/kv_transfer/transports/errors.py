"""The error of a transport. It is apart from the interface, which needs torch."""


class TransferError(Exception):
    pass
