"""What the start-up hook does, just before the program first imports torch or a library built on it."""

from unstall import api, settings
from unstall.errors import UnstallError
from unstall.messages import say
from unstall.trace import sync_trace


def activate() -> None:
    try:
        api.apply_unless_chosen()
    except UnstallError as error:
        # Not an exception, which a guarded import would swallow and so leave the job unpatched.
        say(f"error: {error}")
        raise SystemExit(2) from None
    if settings.is_on(sync_trace.SWITCH):
        sync_trace.install()
