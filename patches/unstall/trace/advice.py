"""The usual fix for a line that waits for the GPU."""

import re

from unstall.trace.sync_recorder import Site

# The first pattern that matches "FILE KIND SOURCE" wins.
_FIXES = (
    (r"p2p_communication\.py device", "Megatron guards a race here. If you accept the risk, turn batch_p2p_sync off."),
    (r"optimizer_with_main_params\.py device", "Needed: nothing else waits for the gradient all-reduces."),
    (
        r"found_inf|grad_scaler\.py|\.scaler\.|\.step\(optimizer",
        "fp16 must know whether to skip the step. bf16 has no such wait.",
    ),
    (
        r"/(lightning|pytorch_lightning|lightning_fabric|nemo|megatron)/\S*\.py ",
        "Library code. `unstall status` shows whether a patch is skipped; the manual lists the syncs that remain.",
    ),
    (r"\.py barrier ", "Drop the barrier: the next collective already orders the ranks."),
    (r"\.py device ", "To time work, record two CUDA events and read them a step later. To order it, use wait_stream."),
    (r"\.py event |synchronize\(", "Wait a step later, or make the stream wait with wait_event instead of the host."),
    (
        r"\.backward\(",
        "An operator waits in backward. torch.cuda.set_sync_debug_mode('error') under detect_anomaly names it.",
    ),
    (
        r"nonzero|masked_select|unique|\[[^\]]*([<>]|[=!]=|mask)",
        "The shape depends on values. Keep it fixed with torch.where.",
    ),
    (r"^\S+ \w+ (if|elif|while|assert)\b", "A branch on a device value. Use torch.where, or test it a step later."),
    (
        r"torch\.(as_)?tensor\(|torch\.cuda\.\w+Tensor\(",
        "Make it on the device (torch.full), or once, outside the step.",
    ),
    (r"\.cuda\(|\.to\(|\.copy_\(", "Copy with non_blocking=True, to or from pinned memory."),
)
_READ = "This reads a device value. Pass the tensor itself to self.log, or read it a step later."


def usual_fix(site: Site) -> str:
    text = f"{site.file.replace(' ', '_')} {site.kind} {site.source}"
    return next((fix for pattern, fix in _FIXES if re.search(pattern, text)), _READ)
