"""Every patch, each after those that it requires."""

from unstall.fixes.lightning import (
    announce,
    log_upload,
    logger_queue,
    progress_bar,
    run_ahead,
    same_patches,
    sigterm,
    step_vote,
    sync_dist,
    time_limit,
    timed_checkpoint,
)
from unstall.fixes.nemo import grad_clip, pipeline_loss, preemption, step_timing, stream_timers

PATCHES = (
    log_upload.PATCH,
    sync_dist.PATCH,
    progress_bar.PATCH,
    logger_queue.PATCH,
    stream_timers.PATCH,
    step_timing.PATCH,
    step_vote.PATCH,
    time_limit.PATCH,
    timed_checkpoint.PATCH,
    sigterm.PATCH,
    preemption.PATCH,
    grad_clip.PATCH,
    pipeline_loss.PATCH,
    run_ahead.PATCH,
    same_patches.PATCH,
    announce.PATCH,
)
