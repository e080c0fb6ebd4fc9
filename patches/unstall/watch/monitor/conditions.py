"""Whether a rank is waiting or working, from its process, its stack and its GPU."""

from unstall.diagnose.evidence import Condition
from unstall.frames.activity import Doing, activity_in
from unstall.frames.frame import is_users
from unstall.frames.owner import is_standard_file
from unstall.watch.monitor.snapshot import Snapshot


def condition_of(snapshot: Snapshot) -> Condition:
    """A rank counts as working only if it cannot be waiting for its GPU, since working ranks are the ones blamed."""
    if snapshot.is_dead:
        return Condition.GONE
    if snapshot.is_stopped:
        return Condition.STOPPED
    if snapshot.is_spinning:
        return Condition.BUSY
    if not snapshot.stack:
        return Condition.UNCLEAR
    activity = activity_in(snapshot.stack, snapshot.statement)
    needs_peers = activity.call not in ("", "destroy_process_group")
    if activity.waits or needs_peers or snapshot.in_our_code or snapshot.device.get("busy"):
        return Condition.WAITING
    is_in_host_code = activity.doing is Doing.BUSY_ON_HOST or not snapshot.has_device
    if snapshot.answered:
        # Where the GPU could not be asked, any line may be reading a tensor.
        return Condition.BUSY if is_in_host_code or snapshot.device.get("busy") is False else Condition.UNCLEAR
    # A library may hold the GIL while it launches a kernel into a full queue.
    innermost = snapshot.stack[0]
    if is_in_host_code or is_users(innermost) or is_standard_file(innermost.file):
        return Condition.HOLDS_GIL
    return Condition.UNCLEAR
