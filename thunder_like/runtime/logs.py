"""The one logger. `THUNDER_LIKE_LOG=info` or `debug` sends it to standard error."""

import logging
import os
import warnings

log = logging.getLogger("thunder_like")

_LEVELS = {"1": logging.INFO, "info": logging.INFO, "debug": logging.DEBUG}


def _switch_on(setting: str) -> None:
    if setting not in _LEVELS:
        warnings.warn(f"THUNDER_LIKE_LOG is `info` or `debug`, not {setting!r}", stacklevel=1)
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[thunder_like] %(message)s"))
    log.addHandler(handler)
    log.setLevel(_LEVELS[setting])


if (_setting := os.environ.get("THUNDER_LIKE_LOG", "").lower()) not in ("", "0"):
    _switch_on(_setting)
