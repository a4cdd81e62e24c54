"""How a worker ended, in words."""

import signal


def cause_of_death(code: int | None) -> str:
    if code is None:
        return "the worker died"
    if code >= 0:
        return f"the worker exited with status {code} before it had a result"
    if code == -signal.SIGKILL:
        return "the worker was killed (SIGKILL), most likely because memory ran out"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"the worker died of {name} ({signal.strsignal(-code)})"
