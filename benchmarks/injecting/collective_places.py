"""The collectives of a NeMo 1.x step, as places at which a fault can strike."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

# Place -> torch.distributed's function, and a function that leads to the call. In the order of a step with overlap off.
COLLECTIVE_PLACES = {
    "forward_all_gather": ("all_gather_into_tensor", "forward_step"),
    "loss_all_reduce": ("all_reduce", "average_losses_across_data_parallel_group"),
    "backward_reduce_scatter": ("reduce_scatter_tensor", "backward"),
    "layer_norm_all_reduce": ("all_reduce", "allreduce_sequence_parallel_gradients"),
    "loss_broadcast": ("broadcast", "training_step"),
    "gradient_reduce_scatter": ("reduce_scatter_tensor", "_start_bucket_grad_sync"),
    "gradient_norm_all_reduce": ("all_reduce", "grad_norm"),
    "parameter_all_gather": ("all_gather_into_tensor", "_start_bucket_param_sync"),
    "preemption_broadcast": ("broadcast", "interrupted"),
}


def follow_collectives(reach: Callable[[str], None]) -> None:
    """Call `reach` with each place, just before its collective is issued.

    Every collective starts by asking whether this rank is in the group. Hooking that question also catches a function
    that was imported by name, and leaves no frame of ours in the stack of the collective itself.
    """
    from torch.distributed import distributed_c10d

    is_outside = distributed_c10d._rank_not_in_group

    def reach_and_ask(group: Any) -> bool:
        asker = sys._getframe(1)
        for place, (operation, caller) in COLLECTIVE_PLACES.items():
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(asker))
            if asker.f_code.co_name == operation and caller in callers:
                reach(place)
        return is_outside(group)

    distributed_c10d._rank_not_in_group = reach_and_ask
