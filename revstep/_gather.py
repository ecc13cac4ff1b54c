"""The name under which pickles of format 1 look for `CSR`."""

from revstep.api.gather import CSR

__all__ = ["CSR"]
