"""What a node's monitor can learn from the node itself: its addresses, its InfiniBand ports and its GPUs' health."""
