"""Why an emulated kernel stops."""


class KernelFault(Exception):
    """The kernel did something that is wrong on the real chip."""


class NotEmulatedError(Exception):
    """The emulator does not know this instruction, or this form of it."""
