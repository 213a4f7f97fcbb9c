"""Tells whether the compiler works on this computer, in words fit for a bug report."""

from thunder_like.tools.self_check.comparing import check

__all__ = ["check"]
